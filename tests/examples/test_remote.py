"""The remote example: 128 coroutine envs against its HTTP server."""

import subprocess
import sys

import psutil
import pytest

from tests.examples.common import EXAMPLES, learns
from tests.faults.common import source_line
from tests.harness import Cli, fetch

pytestmark = pytest.mark.xdist_group("remote")


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, EXAMPLES / "remote/server.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


@pytest.fixture(scope="module")
def run(url, tmp_path_factory):
    with Cli(tmp_path_factory.mktemp("remote")) as cli:
        live = cli.start(EXAMPLES / "remote/config.yaml", f"env.kwargs.url={url}", "total_steps=1e9")
        live.training()
        yield live
        live.stop()
        assert "Unclosed" not in (live.dir / "logs/worker-0.log").read_text()


def clients(run, url):
    """The local ports of the one worker's connections to the server."""
    (worker,) = run.status()["workers"]
    connections = psutil.Process(worker["pid"]).net_connections()
    return {c.laddr.port for c in connections if c.raddr and url.endswith(f":{c.raddr.port}")}


def test_it_learns_with_128_connections_from_one_worker(run, url):
    assert learns(run, 6, within_steps=60_000)  # guessing scores 3.3 of 10
    run.wait_for(lambda: len(clients(run, url)) == 128, "128 connections")


def test_a_request_that_hangs_costs_only_its_env(run, url):
    before, seen = run.training(), len(run.events("fault"))
    assert fetch(f"{url}/hang", method="POST")[0] == 200
    fault = run.event("fault", after=seen)
    assert (fault["kind"], fault["phase"]) == ("hang", "step") and "That env is being rebuilt" in fault["report"]
    assert "quiz.py" in fault["where"] and "self.client.post(" in source_line(fault["where"])
    run.wait_for(lambda: len(clients(run, url)) == 128, "the env to connect again")
    after = run.training()
    assert after["workers"][0]["pid"] == before["workers"][0]["pid"]
    assert after["restarts"] == before["restarts"] + 1
