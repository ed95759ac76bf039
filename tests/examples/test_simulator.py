"""The simulator example, whose servers go silent, die, and would outlive the run if they were let."""

import contextlib
import os
import random
import signal
import socket

import psutil
import pytest

from tests.examples.common import ENDLESS, EXAMPLES, learns
from tests.faults.common import source_line
from tests.harness import Cli, alive, eventually

pytestmark = pytest.mark.xdist_group("simulator")
CONFIG = EXAMPLES / "simulator/config.yaml"
ENVS = 4


def free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


@contextlib.contextmanager
def reserved_ports():
    """A block below the ephemeral range. Holding the port after it keeps other copies of these tests out."""
    for base in random.SystemRandom().sample(range(22_000, 30_000, ENVS + 1), 50):
        try:
            claim = socket.create_server(("127.0.0.1", base + ENVS))
        except OSError:
            continue
        with claim:
            if all(map(free, ports := range(base, base + ENVS))):
                yield ports
                return
    pytest.fail("found no free block of ports")


def servers(run):
    """The pid of the run's server on each port, by what it listens on."""
    found = {}
    for process in psutil.Process(run.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if str(EXAMPLES / "simulator/server.py") in process.cmdline():
                found |= {c.laddr.port: process.pid for c in process.net_connections() if c.status == "LISTEN"}
    return found


@pytest.fixture(scope="module")
def ports():
    with reserved_ports() as block:
        yield block


@pytest.fixture(scope="module")
def run(ports, tmp_path_factory):
    with Cli(tmp_path_factory.mktemp("simulator")) as cli:
        live = cli.start(CONFIG, *ENDLESS, f"env.kwargs.base_port={ports.start}", "env.kwargs.timeout_s=3")
        live.training()
        yield live
        last = servers(live)
        live.stop()
        assert len(last) == ENVS and not any(map(alive, last.values())) and all(map(free, ports))


def test_it_learns_to_reach_the_beacon(run):
    # Arriving earns 2, and an episode that does not arrive less than 1.
    assert learns(run, 1.5, within_steps=30_000)


def disturb(run, ports, act, *, whole_worker):
    """Call `act(worker, server)` for env 3. Returns the report, after checking who was replaced, and who was not."""
    before, old, seen = run.training(), servers(run), len(run.events("fault"))
    act(before["workers"][1]["pid"], old[ports[3]])
    fault = run.event("fault", after=seen)
    run.wait_for(lambda: servers(run).get(ports[3], old[ports[3]]) != old[ports[3]], "a new server")
    after, new = run.training(), servers(run)
    assert (fault["who"], fault["pid"]) == ("worker 1", before["workers"][1]["pid"])
    assert after["workers"][0]["pid"] == before["workers"][0]["pid"] and alive(fault["pid"]) != whole_worker
    assert after["restarts"] == before["restarts"] + 1 and sorted(new) == list(ports)
    assert [new[port] == old[port] for port in ports] == [True, True, not whole_worker, False]
    assert [alive(old[port]) for port in ports] == [True, True, not whole_worker, False]
    return fault


@pytest.mark.parametrize(
    ("number", "errors"),
    [(signal.SIGSTOP, ["TimeoutError"]), (signal.SIGKILL, ["hung up", "ConnectionResetError", "BrokenPipeError"])],
    ids=["silent", "dead"],
)
def test_a_lost_server_is_reported_by_the_envs_own_error_and_replaced_on_its_port(run, ports, number, errors):
    fault = disturb(run, ports, lambda worker, server: os.kill(server, number), whole_worker=False)
    assert (fault["kind"], fault["env"]) == ("exception", 3)  # not a hang, which would have waited for the deadline
    assert any(error in fault["message"] for error in errors) and fault["report"] in run.stderr
    assert "rover.py" in fault["where"] and source_line(fault["where"]) in fault["report"]


def test_a_worker_that_cannot_close_its_servers_still_frees_their_ports(run, ports):
    assert "SIGKILL" in disturb(run, ports, lambda worker, server: run.kill(worker), whole_worker=True)["message"]


def test_no_server_outlives_a_killed_supervisor(cli):
    with reserved_ports() as ports:
        run = cli.start(CONFIG, f"env.count={ENVS}", "workers.count=1", f"env.kwargs.base_port={ports.start}")
        pids = run.wait_for(lambda: len(found := servers(run)) == ENVS and list(found.values()), "the servers")
        # A stopped worker cannot close its envs, so their servers are left to asyncrl.
        run.kill(psutil.Process(pids[0]).ppid(), signal.SIGSTOP)
        run.process.kill()
        eventually(lambda: not any(map(alive, pids)) and all(map(free, ports)), what="the servers to end")
