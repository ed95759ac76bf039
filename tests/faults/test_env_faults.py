"""One env after another fails in one long run, which survives them all and never learns from wrong data."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.faults.common import CENTRAL, obeyed_at, source_line
from tests.faulty import order
from tests.harness import ROOT, Cli, alive

pytestmark = pytest.mark.xdist_group("env faults")
DEADLINE_S = 3
PHASES = {"build": "the env's constructor", "reset": "env.reset()", "step": "env.step()"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    deadlines = [f"workers.{name}_timeout_s={DEADLINE_S}" for name in ("start", "reset", "step")]
    with Cli(tmp_path_factory.mktemp("faults")) as cli:
        live = cli.start(*CENTRAL, *deadlines, "workers.max_memory_mb=300", "total_steps=1e9")
        live.training()
        yield live
        faults = len(live.events("fault"))
        assert f"It survived {faults} faults" in live.stop().stderr
        assert live.metrics[-1]["audited"] == live.summary["steps"]


def provoke(run, phase, misdeed):
    """Order a misdeed of env 1. Returns the report, after checking that this env alone was rebuilt, or its worker."""
    folder, before, seen = run.dir.parent, run.training(), len(run.events("fault"))
    order(folder, f"{phase} {misdeed}", env=1)
    if phase == "build":
        os.kill(before["workers"][1]["pid"], signal.SIGKILL)
    extra = phase == "build"
    fault = run.event("fault", after=seen + extra)
    after = run.training()
    assert (fault["who"], fault["env"], fault["phase"]) == ("worker 1", 1, phase)
    assert after["restarts"] == before["restarts"] + 1 + extra
    assert after["workers"][0]["pid"] == before["workers"][0]["pid"]
    process_lost = fault["kind"] in ("crash", "hang")
    assert (after["workers"][1]["pid"] != fault["pid"], not alive(fault["pid"])) == (process_lost, process_lost)
    assert (fault["step"] is not None) == (phase == "step")
    assert f"{ROOT}/asyncrl/" not in fault["report"]
    run.wait_for(lambda: fault["report"] in run.stderr)
    return fault, fault["time"] - obeyed_at(folder)


@pytest.mark.parametrize(
    ("phase", "misdeed", "message", "line"),
    [
        ("step", "raise", "RuntimeError: the simulator lost its licence", "raise RuntimeError"),
        ("reset", "raise", "RuntimeError: the simulator lost its licence", "raise RuntimeError"),
        ("step", "exit", "SystemExit: 3", "sys.exit(3)"),
        ("step", "quit", "exited with code 0", None),
        ("step", "segfault", "was killed by SIGSEGV", "ctypes.string_at(0)"),
        ("build", "segfault", "was killed by SIGSEGV", "ctypes.string_at(0)"),
        ("reset", "kill", "was killed by SIGKILL", None),
        ("step", "fork", "exited with code 7", None),
    ],
)
def test_a_dead_env_is_reported_within_a_second_and_replaced(run, phase, misdeed, message, line):
    fault, delay_s = provoke(run, phase, misdeed)
    assert message in fault["message"] and PHASES[phase] in fault["message"]
    assert line is None or line in source_line(fault["where"])
    assert ("about to touch address 0" in fault["output"]) == (misdeed == "segfault")
    assert delay_s < 1


@pytest.mark.parametrize(
    ("phase", "misdeed", "line", "setting"),
    [
        ("step", "sleep", "time.sleep(1000)", "step_timeout_s"),
        ("step", "spin", ("while True", "pass"), "step_timeout_s"),
        ("step", "native", "PyDLL", "step_timeout_s"),
        ("reset", "deaf", "time.sleep(1000)", "reset_timeout_s"),
        ("build", "native", "PyDLL", "start_timeout_s"),
        ("step", "stop", None, "step_timeout_s"),
    ],
)
def test_a_hung_env_is_warned_of_and_then_replaced_at_its_deadline(run, phase, misdeed, line, setting):
    seen = len(run.events("warning"))
    fault, delay_s = provoke(run, phase, misdeed)
    (warning,) = [event for event in run.events("warning")[seen:] if event["pid"] == fault["pid"]]
    assert f"raise workers.{setting}" in fault["advice"] and warning["time"] < fault["time"] - 0.5
    assert DEADLINE_S - 0.1 < delay_s < DEADLINE_S + 1
    for report in (warning, fault):
        if line is None:
            assert "stopped, by SIGSTOP" in report["message"]
        else:
            assert any(text in source_line(report["where"]) for text in ([line] if isinstance(line, str) else line))


@pytest.mark.parametrize(
    ("phase", "misdeed", "message"),
    [
        ("step", "nan", "of its episode, observation[5] is NaN"),
        ("reset", "nan", "at reset (step 0), observation[5] is NaN"),
        ("step", "inf-at-end", "observation[0] is inf"),
        ("step", "inf-reward", "reward is inf"),
        ("step", "shape", "observation has shape (1,), expected (7,)"),
        ("reset", "none", "observation is None"),
        ("step", "four", "returned 4 values, expected 5"),
    ],
)
def test_wrong_data_is_a_fault_of_the_env_that_made_it(run, phase, misdeed, message):
    fault, _ = provoke(run, phase, misdeed)
    assert fault["kind"] == "bad_data" and message in fault["message"]
    assert source_line(fault["where"]).startswith(f"def {phase}(")


def test_a_repeat_is_counted_and_not_reprinted(run):
    seen = len(run.events("fault"))
    for repeat, env in enumerate((0, 1, 0)):
        order(run.dir.parent, "reset exit", env)
        assert run.event("fault", after=seen + repeat)["count"] == repeat + 1
        run.training()
    assert run.stderr.count("in env.reset(): SystemExit: 3") == 1
    assert ["report" in event for event in run.events("fault")[seen:]] == [True, False, False]


def test_the_others_keep_training_while_one_hangs(run):
    before, seen = run.training(), len(run.events("fault"))
    order(run.dir.parent, "reset sleep", env=0)
    fault = run.event("fault", after=seen)
    stuck_since = obeyed_at(run.dir.parent)
    run.training()
    assert len([row for row in run.metrics if stuck_since + 1 < row["time"] < fault["time"]]) > 2
    assert run.status()["workers"][1]["pid"] == before["workers"][1]["pid"]


def test_simulators_are_gone_before_the_replacement_starts(run):
    folder, before = run.dir.parent, run.training()
    order(folder, "step simulators")
    pids = run.wait_for(lambda: (folder / "simulators").exists() and (folder / "simulators").read_text().split())
    assert [alive(int(pid)) for pid in pids] == [True] * 3
    os.kill(before["workers"][0]["pid"], signal.SIGKILL)
    run.until(lambda status: status["workers"][0]["pid"] != before["workers"][0]["pid"])
    assert not any(alive(int(pid)) for pid in pids)
    assert not Path("/dev/shm", (folder / "shared-memory").read_text()).exists()


def test_a_rude_env_is_harmless(run):
    before = run.training()
    order(run.dir.parent, "step rude")
    run.wait_for(lambda: "flood" in (run.dir / "logs/worker-0.log").read_text())
    assert run.training()["restarts"] == before["restarts"]
    assert (run.dir / "logs/worker-0.log").stat().st_size <= 1 << 20 and "flood\nflood" not in run.stderr


def test_a_leaky_worker_is_recycled(run):
    seen, closed = len(run.events("fault")), run.dir.parent / "closed-order-1"
    assert 10 < run.until(lambda status: status["workers"][1]["memory_mb"])["workers"][1]["memory_mb"] < 300
    closed.unlink(missing_ok=True)
    order(run.dir.parent, "step leak", env=1)
    assert "over the limit of 300 MB" in run.event("fault", after=seen)["message"]
    run.training()
    assert closed.exists()


def test_a_suspended_run_has_no_timeout(run):
    before = run.training()
    children = [child["pid"] for child in (*before["workers"], before["learner"], before["inference"])]
    for pid in (run.process.pid, *children):
        os.kill(pid, signal.SIGSTOP)
    time.sleep(DEADLINE_S + 1)
    for pid in (run.process.pid, *children):
        os.kill(pid, signal.SIGCONT)
    assert run.training()["restarts"] == before["restarts"]
