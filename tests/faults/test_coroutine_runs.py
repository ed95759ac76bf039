"""Coroutine envs that end their run, cost their worker, or run in step."""

import pytest

from tests.faults.common import AWAITED
from tests.faulty import order
from tests.harness import alive, env


@pytest.mark.slow
def test_an_env_that_keeps_failing_ends_the_run(cli):
    order(cli.folder, "build raise always", env=3)
    error = cli.run(*AWAITED, "env.count=8", code=1).summary["error"]
    assert "lost its licence" in error["message"] and "gave up on env 3" in error["outcome"]
    assert "Only 7 of 8 envs started" in error["advice"]


@pytest.mark.slow
def test_a_simulator_that_close_did_not_end_costs_the_worker(cli):
    run = cli.start(*AWAITED, "env.count=2")
    before = run.training()
    order(cli.folder, "step simulators")
    pids = run.wait_for(lambda: (cli.folder / "simulators").exists() and (cli.folder / "simulators").read_text())
    order(cli.folder, "step raise")
    run.until(lambda status: status["workers"][0]["pid"] != before["workers"][0]["pid"])
    assert not any(alive(int(pid)) for pid in pids.split()) and run.training()["restarts"] == 1
    run.stop()


@pytest.mark.slow
def test_the_stall_watchdog_sees_through_a_turning_loop(cli):
    run = cli.start(*AWAITED, "env.count=1", "stall_timeout_s=3")
    run.training()
    order(cli.folder, "step await")
    assert run.end(1).summary["error"]["kind"] == "stall"


@pytest.mark.slow
def test_with_no_lag_they_are_synchronous_and_can_be_evaluated(cli):
    words = ("env.count=6", "algo.rollout_steps=4", "algo.max_policy_lag=0", "model.memory=lstm", "total_steps=480")
    run = cli.run(env("make_awaited_later", "faulty"), *AWAITED[1:], *words, "model.feed_previous=true")
    assert max(row["lag_log_ratio"] for row in run.metrics) < 1e-5 and run.metrics[-1]["unseen"] == 0
    assert len(cli.json("eval", "run")["returns"]) == 10


def test_check_shows_what_a_hung_coroutine_awaits(cli):
    order(cli.folder, "step await")
    assert "await asyncio.Event().wait()" in cli("check", AWAITED[0], "workers.step_timeout_s=1", code=1).stderr
