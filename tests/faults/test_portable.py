"""The path that macOS takes, run with Linux's own calls taken away from every process."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.faults.common import CENTRAL, source_line
from tests.faulty import order
from tests.harness import alive, eventually

WITHOUT_LINUX = """
import os, resource, select, signal
for module, names in (
    (os, "memfd_create pidfd_open sched_getaffinity"), (resource, "prlimit"), (select, "epoll"), (signal, "SIGRTMIN")
):
    for name in names.split():
        vars(module).pop(name, None)
"""
AS_UNDER_GVISOR = """
import resource
def setrlimit(which, limits, real=resource.setrlimit):
    if which == 10:
        raise ValueError("not allowed to raise maximum limit")
    real(which, limits)
resource.setrlimit = setrlimit
"""


def customize(cli, monkeypatch, code):
    (site := cli.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


@pytest.fixture
def run(cli, monkeypatch):
    customize(cli, monkeypatch, WITHOUT_LINUX)
    return cli.start(*CENTRAL, "workers.step_timeout_s=3")


def start_orphans(run):
    (listing := run.dir.parent / "orphans").unlink(missing_ok=True)
    order(run.dir.parent, "step orphans")
    pids = list(map(int, run.wait_for(lambda: listing.exists() and listing.read_text().split())))
    assert [alive(pid) for pid in pids] == [True] * 3
    return pids


def test_with_portable_calls_only_it_trains_replaces_workers_and_cleans_up(run):
    worker = run.training()["workers"][0]["pid"]
    if psutil.LINUX:  # the test would otherwise pass on Linux's own path
        assert "memfd:asyncrl" not in Path(f"/proc/{worker}/maps").read_text()
        assert psutil.Process(worker).rlimit(psutil.RLIMIT_LOCKS) == psutil.Process().rlimit(psutil.RLIMIT_LOCKS)

    pids = start_orphans(run)
    order(run.dir.parent, "step native")
    assert "PyDLL" in source_line(run.event("fault")["where"])
    worker = run.until(lambda status: status["workers"][0]["pid"] not in (worker, None))["workers"][0]["pid"]
    assert not any(map(alive, pids))

    run.training()
    pids = start_orphans(run)
    order(run.dir.parent, "step raise")  # whose they are cannot be told, so the worker goes, and gets to exit by itself
    worker = run.until(lambda status: status["workers"][0]["pid"] not in (worker, None))["workers"][0]["pid"]
    assert not any(map(alive, pids))

    run.training()
    *pids, nameless = start_orphans(run)
    os.kill(nameless, signal.SIGKILL)  # once its parent is dead, nothing ties it to the run
    run.kill(worker)
    run.until(lambda status: status["workers"][0]["pid"] != worker)
    assert not any(map(alive, pids))

    run.training()
    pids = [*start_orphans(run), *(child.pid for child in psutil.Process(run.process.pid).children())]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        run.process.kill()
        eventually(lambda: not any(map(alive, pids)), timeout_s=5)
        assert bystander.poll() is None


def test_where_the_limit_cannot_be_set_children_start_and_are_cleaned_up(cli, monkeypatch):
    customize(cli, monkeypatch, AS_UNDER_GVISOR)
    (cli.folder / "mine.py").write_text(
        "import subprocess, gymnasium\n"
        "def make():\n"
        "    print(subprocess.Popen(['sleep', '1000'], start_new_session=True).pid, file=open('pid', 'w'))\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    cli("check", "mine.py:make", "--steps", 5, "env.count=1")
    assert not alive(int((cli.folder / "pid").read_text()))
