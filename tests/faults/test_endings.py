"""However a run is ended, it saves what it can, says what it lost and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from asyncrl.policy.saved import read_tensors
from asyncrl.storage import checkpoints
from tests.faults.common import CENTRAL, FAULTY
from tests.faulty import order
from tests.harness import ROOT, alive, eventually


def interrupt(run, number, everyone=False, code=None):
    """Signal the run's process group as a terminal does, or every process as a scheduler does. Returns the delay."""
    children, sent = psutil.Process(run.process.pid).children(), time.monotonic()
    os.killpg(run.process.pid, number)
    for child in children if everyone else ():
        child.send_signal(number)
    run.end(code or 128 + number)
    assert "Traceback" not in run.stderr + "".join(log.read_text() for log in run.dir.glob("logs/*"))
    assert "<Future" not in run.stderr
    return time.monotonic() - sent


def hang_env(run, misdeed="native"):
    order(run.dir.parent, f"step {misdeed}")
    run.wait_for(lambda: not (run.dir.parent / "order-0").exists())


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("number", "everyone"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_checkpoints_and_exits_also_with_a_worker_hung(cli, number, everyone):
    run = cli.start(*CENTRAL)
    run.training()
    hang_env(run, "deaf")
    assert interrupt(run, number, everyone) < 10
    summary = run.summary
    assert summary["state"] == "stopped" and summary["steps"] == run.metrics[-1]["steps"]
    assert checkpoints.find(run.dir)[0].meta["progress"]["steps"] == summary["steps"]
    assert everyone or (cli.folder / "closed-order-1").exists()


@pytest.mark.parametrize("moment", ["run", "run/http.json", "run/logs/learner.log"])
def test_a_signal_during_start_up_is_as_clean(cli, moment):
    run = cli.start(*FAULTY)
    run.wait_for((cli.folder / moment).exists)
    assert interrupt(run, signal.SIGINT) < 10
    assert run.summary["state"] == "stopped"


@pytest.mark.slow
def test_with_the_learner_hung_the_loss_is_stated(cli):
    run = cli.start(*CENTRAL, "checkpoint.every_s=2")
    saved = run.event("checkpoint")
    run.training()
    (cli.folder / "learner-hang").touch()
    run.wait_for(lambda: not (cli.folder / "learner-hang").exists())
    assert 5 <= interrupt(run, signal.SIGINT, code=1) < 10
    kept = checkpoints.find(run.dir)[0].meta["progress"]["steps"]
    assert kept >= saved["steps"] and "wrote no closing checkpoint" in run.stderr
    assert f"from step {kept:,}, so {run.summary['steps'] - kept:,} steps were lost" in run.summary["error"]["report"]


@pytest.mark.slow
def test_a_stop_during_a_long_gradient_step_saves_the_state_before_it(cli):
    run = cli.start(*CENTRAL)
    run.training()
    (cli.folder / "learner-slow").touch()
    run.wait_for(lambda: not (cli.folder / "learner-slow").exists())
    assert cli("stop", "run").stdout.startswith("stopped at step")
    summary, saved = run.end().summary, checkpoints.find(run.dir)[0]
    assert saved.meta["progress"]["steps"] == summary["checkpoint"]["steps"] == run.metrics[-1]["steps"] > 0
    assert read_tensors(saved)["optimizer.steps"] == summary["updates"] and summary["error"] is None


@pytest.mark.slow
def test_a_stop_while_the_learner_is_replaced_fails_with_the_loss(cli):
    run = cli.start(*CENTRAL)
    run.kill(first := run.training()["learner"]["pid"])
    run.kill(run.until(lambda status: status["learner"]["pid"] != first)["learner"]["pid"], signal.SIGSTOP)
    assert "steps were lost" in cli("stop", "run", code=1).stderr
    assert run.end(1).summary["error"]["who"] == "the learner"


@pytest.mark.slow
def test_a_stop_waits_for_a_slow_disk(cli):
    (cli.folder / "slow_disk.py").write_text(
        "import os, time\nfrom asyncrl.algorithms.ppo import PPO\n"
        "class Slow(PPO):\n    def setup(self):\n        super().setup()\n"
        "        pauses = iter([7])\n        os.fsync = lambda _: time.sleep(next(pauses, 0))\n"
    )
    run = cli.start(*CENTRAL, "algo.name=slow_disk.py:Slow")
    run.training()
    interrupt(run, signal.SIGTERM)
    assert run.summary["checkpoint"]["steps"] == run.summary["steps"]


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once(cli):
    run = cli.start(*CENTRAL)
    run.kill(run.training()["learner"]["pid"], signal.SIGSTOP)
    run.process.send_signal(signal.SIGINT)
    run.wait_for(lambda: "Ctrl-C again" in run.stderr)
    assert interrupt(run, signal.SIGINT) < 2


def test_after_kill_9_everything_is_gone_and_the_run_resumes(cli):
    run = cli.start(*CENTRAL, "checkpoint.every_s=0.5")
    run.event("checkpoint")
    order(cli.folder, "step simulators")
    simulators = run.wait_for(lambda: (cli.folder / "simulators").exists() and (cli.folder / "simulators").read_text())
    hang_env(run)
    pids = [*map(int, simulators.split()), *(child.pid for child in psutil.Process(run.process.pid).children())]
    bystander = subprocess.Popen(["sleep", "1000"])
    os.killpg(run.process.pid, signal.SIGKILL)
    eventually(lambda: not any(map(alive, pids)), timeout_s=5)
    assert bystander.poll() is None
    bystander.kill()
    bystander.wait()

    status = cli.json("status", "run")
    assert status["state"] == "failed" and "--resume" in status["error"]["advice"]
    saved = checkpoints.find(run.dir)[0].meta["progress"]["steps"]
    resumed = cli.run("--resume", f"total_steps={saved + 64}")
    assert resumed.events("started")[-1]["steps"] == saved
    assert [row["steps"] for row in resumed.metrics] == list(range(32, saved + 65, 32))


def test_stacks_and_the_stall_watchdog_say_who_waits_on_whom(cli):
    run = cli.start(*FAULTY, "algo.max_policy_lag=0", "stall_timeout_s=6")
    pid = run.training()["workers"][0]["pid"]
    hang_env(run)
    shown = cli("stacks", "run").stdout
    report = run.end(1).summary["error"]["report"]
    assert "no progress for 6 s: it waits for rollouts: worker 0 is in env.step()" in report
    for text in (shown, report):
        assert f"worker 0 (pid {pid}): collecting, in env.step()" in text and "PyDLL(None).sleep(1000)" in text
        assert "worker 1 (pid" in text and "the learner (pid" in text
    assert run.summary["checkpoint"]["steps"] == run.summary["steps"]
    assert "not live" in cli("stacks", "run", code=1).stderr


@pytest.mark.slow
def test_a_blocked_terminal_stops_nothing(cli):
    read, write = os.pipe()
    os.set_blocking(write, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(write, b"x")
    os.set_blocking(write, True)
    run = cli.run(*CENTRAL, "total_steps=128", stderr=write)
    os.close(read)
    os.close(write)
    assert run.summary["steps"] == 128


@pytest.mark.slow
def test_an_interrupted_train_call_checkpoints(tmp_path):
    # A background job starts with SIGINT ignored.
    code = "import asyncrl, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code += f"asyncrl.train({FAULTY[0]!r}, dir='run', env={{'count': 2}}, algo={{'rollout_steps': 8}})"
    with subprocess.Popen(
        [sys.executable, "-c", code], stderr=subprocess.DEVNULL, env={**os.environ, "PYTHONPATH": str(ROOT)}
    ) as script:
        eventually((tmp_path / "run/metrics.jsonl").exists)
        script.send_signal(signal.SIGINT)
        assert script.wait(10) == -signal.SIGINT
    assert checkpoints.find(tmp_path / "run")[0].meta["progress"]["steps"] > 0
