"""Driving the real command line from tests."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

TAG = "ASYNCRL_TEST_TAG"
ROOT = Path(__file__).parents[1]
#: Small batches and cheap updates, for tests that are not about learning.
QUICK = ("env.count=2", "algo.rollout_steps=16", "algo.epochs=1")


def need(module=None, program=None):
    if not (importlib.util.find_spec(module) if module else shutil.which(program)):
        lacking(module or program)


def lacking(what):
    """Skip without an optional dependency, except in CI, which must have them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def env(name, module="envs"):
    return f"{ROOT / 'tests' / module}.py:{name}"


def eventually(condition, timeout_s=90, what=None):
    give_up = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < give_up, f"waited {timeout_s} s for {what or condition}"
        time.sleep(0.05)
    return result


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def tagged(tag):
    """The live processes that descend from a test, found without the product's own marks."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(TAG) == tag and alive(process.pid):
                found.append(process)
    return [process for process in found if not _is_our_resource_tracker(process)]


def _is_our_resource_tracker(process):
    """Libraries that an ONNX export calls make Python start one, which lives as long as the test process."""
    with contextlib.suppress(psutil.Error):
        return process.ppid() == os.getpid() and "multiprocessing.resource_tracker" in " ".join(process.cmdline())
    return False


def read_lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


def fetch(url, token=None, method="GET", body=None, headers=()):
    """Returns the status code and the decoded body."""
    request = urllib.request.Request(url, body, dict(headers), method=method)
    if token:
        request.add_header("Authorization", f"Bearer {token}")
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        content = response.read().decode()
        return response.status, json.loads(content) if "json" in response.headers["Content-Type"] else content


class Live:
    """One `asyncrl run` process."""

    def __init__(self, process, folder, log):
        self.process, self.dir, self._log = process, folder, log

    @property
    def stderr(self):
        return self._log.read_text(errors="replace")

    @property
    def summary(self):
        return json.loads((self.dir / "summary.json").read_text())

    @property
    def metrics(self):
        return read_lines(self.dir / "metrics.jsonl")

    def events(self, name):
        return [event for event in read_lines(self.dir / "events.jsonl") if event["event"] == name]

    def wait_for(self, condition, what=None):
        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"the run ended with {self.process.returncode}:\n{self.stderr}"
            return result

        return eventually(check, what=what)

    def event(self, name, after=0):
        return self.wait_for(lambda: self.events(name)[after:], f"a {name} event")[0]

    @property
    def address(self):
        path = self.dir / "http.json"
        self.wait_for(lambda: "Run directory" in self.stderr and path.exists(), "http.json")
        return json.loads(path.read_text())

    def request(self, route, method="GET", body=None):
        address = self.address
        return fetch(address["url"] + route, address["token"], method, body)

    def status(self):
        return self.request("/status")[1]

    def until(self, condition):
        def check():
            with contextlib.suppress(OSError):
                return condition(status := self.status()) and status
            return None

        return self.wait_for(check)

    def training(self):
        """Wait for fresh updates, made with rollouts from every worker."""
        before = self.until(lambda status: status["state"] == "running")

        def moved(status):
            pairs = zip(status["workers"], before["workers"], strict=True)
            return status["updates"] > before["updates"] + 1 and all(a["steps"] > b["steps"] for a, b in pairs)

        return self.until(moved)

    def kill(self, pid, number=None):
        """Signal one of this run's children."""
        assert psutil.Process(pid).ppid() == self.process.pid
        os.kill(pid, number or signal.SIGKILL)

    def end(self, code=0, timeout_s=200):
        assert self.process.wait(timeout_s) == code, self.stderr
        return self

    def stop(self):
        self.process.terminate()
        return self.end(143)


class Cli(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self._started = folder, 0

    def __call__(self, *words, code=0, **options):
        done = subprocess.run(_command(words), capture_output=True, text=True, cwd=self.folder, **options)
        assert done.returncode == code, done.stderr
        return done

    def json(self, *words):
        return json.loads(self(*words, "--json").stdout)

    def start(self, *words, dir="run", prefix=(), **options):
        self._started += 1
        log = self.folder / f"stderr-{self._started}.txt"
        with log.open("wb") as file:
            command = [*prefix, *_command(("run", *words, "--dir", dir))]
            process = subprocess.Popen(command, **{"stderr": file, "cwd": self.folder, "process_group": 0, **options})
        self.callback(process.wait)
        self.callback(process.kill)
        return Live(process, self.folder / dir, log)

    def run(self, *words, code=0, **options):
        return self.start(*words, **options).end(code)


def _command(words):
    return [sys.executable, "-m", "asyncrl", *map(str, words)]
