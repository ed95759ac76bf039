"""One long run survives one fault after another, with every batch audited. The last test ends it."""

import socket
import subprocess
import sys

import psutil
import pytest

from asyncrl.storage import checkpoints
from tests.harness import Cli, alive, eventually, fetch
from tests.windows.common import faulty_run, obey, source_line, start_simulators

pytestmark = pytest.mark.xdist_group("windows faults")

CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    with Cli(tmp_path_factory.mktemp("faults")) as commands:
        yield commands


@pytest.fixture(scope="module")
def run(cli):
    settings = ("workers.step_timeout_s=4", "workers.max_restarts=100", "checkpoint.every_s=1", "checkpoint.keep=1")
    live = cli.start(*faulty_run(cli.folder), *settings)
    live.training()
    return live


@pytest.mark.parametrize(
    ("misdeed", "message", "line"),
    [
        ("raise", "RuntimeError: the simulator lost its licence", "raise RuntimeError"),
        ("crash", "was ended by an access violation (0xC0000005)", "_read_null"),
        ("native", "timed out after 4 s", "Sleep(1_000_000)"),
    ],
)
def test_a_faulty_env_is_reported_with_its_line_and_built_again(run, misdeed, message, line):
    before, seen = run.training(), len(run.events("fault"))
    obey(run, f"step {misdeed}", env=1)
    fault, after = run.event("fault", after=seen), run.training()
    assert message in fault["message"] and (fault["env"], fault["phase"]) == (1, "step")
    assert line in source_line(fault["where"]) and "\\asyncrl\\envs\\" not in fault["report"]
    assert ("address 0 ✓" in fault["output"]) == (misdeed == "crash")
    assert fault["pid"] == before["workers"][1]["pid"]
    assert (fault["pid"] == after["workers"][1]["pid"]) == alive(fault["pid"]) == (misdeed == "raise")
    assert after["restarts"] == before["restarts"] + 1 and after["workers"][0]["pid"] == before["workers"][0]["pid"]


def test_stacks_show_an_env_that_waits(run):
    obey(run, "step sleep")
    (worker,) = [entry for entry in run.request("/stacks")[1]["processes"] if entry["who"] == "worker 0"]
    assert "time.sleep(1000)" in source_line(worker["where"]) and "Another thread" not in worker["stack"]
    run.request("/workers/0/restart", "POST")
    run.until(lambda status: status["workers"][0]["pid"] != worker["pid"])


def test_simulators_are_gone_before_the_replacement_starts(run):
    worker = run.training()["workers"][0]["pid"]
    port, pids = start_simulators(run)
    assert all(map(alive, pids))
    psutil.Process(worker).kill()
    run.until(lambda status: status["workers"][0]["pid"] != worker)
    assert not any(map(alive, pids))
    socket.create_server(("127.0.0.1", port)).close()


def test_a_slow_native_call_and_a_rude_env_are_harmless(run):
    before, seen = run.training(), len(run.events("fault"))
    obey(run, "step dawdle")
    obey(run, "step rude")
    run.wait_for(lambda: b"flood" in (run.dir / "logs/worker-0.log").read_bytes())
    assert run.training()["restarts"] == before["restarts"]
    obey(run, "step quit")
    fault = run.event("fault", after=seen)
    assert "exited with code 0" in fault["message"] and not fault["traceback"]  # the slow call's stack is stale


def test_the_api_and_the_commands_steer_it(run, cli):
    run.training()
    assert fetch(run.address["url"] + "/status")[0] == 401 and "<html" in run.request("/")[1]
    assert run.until(lambda status: status["learner"]["memory_mb"])["learner"]["memory_mb"] > 50
    assert run.request("/pause", "POST")[1]["state"] == "paused" == cli.json("status", "run")["state"]
    run.request("/unpause", "POST")
    assert "in use by a live run" in cli("run", "--resume", "--dir", "run", code=2).stderr


def test_a_killed_learner_is_restored(run):
    run.event("checkpoint")
    learner = run.training()["learner"]["pid"]
    psutil.Process(learner).kill()
    assert run.event("restored")["steps"] > 0
    assert run.training()["learner"]["pid"] != learner


def test_a_hard_kill_leaves_nothing_and_the_run_resumes_until_ctrl_c(run, cli):
    assert "Exception in callback" not in run.stderr and "disk" not in [fault["kind"] for fault in run.events("fault")]
    status, (_, pids) = run.training(), start_simulators(run)
    obey(run, "step native")
    pids += [child["pid"] for child in (*status["workers"], status["learner"], status["inference"])]
    psutil.Process(status["pid"]).kill()
    eventually(lambda: not any(map(alive, pids)), timeout_s=5)
    assert cli.json("status", "run")["state"] == "failed"

    saved = checkpoints.find(run.dir)[0].meta["progress"]["steps"]
    resumed = cli.start("--resume", creationflags=subprocess.CREATE_NO_WINDOW)
    status = resumed.training()
    assert resumed.events("started")[-1]["steps"] == saved
    faults = len(resumed.events("fault"))
    obey(resumed, "step native")
    subprocess.run([sys.executable, "-c", CTRL_C, str(status["pid"])], check=True)
    summary = resumed.end(130, timeout_s=10).summary
    assert (
        summary["state"] == "stopped" and len(resumed.events("fault")) == faults and "Traceback" not in resumed.stderr
    )
    assert checkpoints.find(run.dir)[0].meta["progress"]["steps"] == summary["steps"] > saved
    assert [row["steps"] for row in resumed.metrics] == list(range(32, summary["steps"] + 1, 32))
