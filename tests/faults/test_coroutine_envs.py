"""Hundreds of coroutine envs in one worker, failing one at a time, with every batch audited."""

import pytest

from tests.faults.common import source_line
from tests.faulty import order
from tests.harness import Cli, alive, env

pytestmark = pytest.mark.xdist_group("coroutine envs")
AWAITED = (env("make_awaited", "faulty"), f"algo.name={env('Audited', 'algorithms')}", "algo.epochs=1")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Cli(tmp_path_factory.mktemp("coroutines")) as cli:
        live = cli.start(*AWAITED, "env.count=200", "workers.step_timeout_s=2", "total_steps=1e9")
        live.training()
        yield live
        assert live.stop().metrics[-1]["audited"] == live.summary["steps"]
        assert len(list(cli.folder.glob("closed-*"))) == 200


@pytest.mark.parametrize(
    ("misdeed", "message", "line", "whole_worker"),
    [
        ("raise", "RuntimeError", "raise RuntimeError", False),
        ("cancelled", "CancelledError", "raise asyncio.CancelledError", False),
        ("nan", "observation[5] is NaN", "async def step", False),
        ("await", "timed out after 2 s", "asyncio.Event().wait()", False),
        ("stubborn", "timed out after 2 s", "asyncio.sleep(1000)", True),
        ("native", "timed out after 2 s", "PyDLL", True),
    ],
)
def test_one_env_is_rebuilt_and_the_worker_only_if_it_must_be(run, misdeed, message, line, whole_worker):
    before, seen = run.training(), len(run.events("fault"))
    order(run.dir.parent, f"step {misdeed}", env=100 + seen)
    fault = run.event("fault", after=seen)
    assert (fault["env"], fault["phase"]) == (100 + seen, "step")
    assert message in fault["message"] and line in source_line(fault["where"])
    after = run.training()
    assert after["restarts"] == before["restarts"] + 1
    assert (after["workers"][0]["pid"] != before["workers"][0]["pid"]) == whole_worker


def test_an_env_that_keeps_failing_ends_the_run(cli):
    order(cli.folder, "build raise always", env=3)
    error = cli.run(*AWAITED, "env.count=8", code=1).summary["error"]
    assert "lost its licence" in error["message"] and "gave up on env 3" in error["outcome"]
    assert "Only 7 of 8 envs started" in error["advice"]


def test_a_simulator_that_close_did_not_end_costs_the_worker(cli):
    run = cli.start(*AWAITED, "env.count=2")
    before = run.training()
    order(cli.folder, "step simulators")
    pids = run.wait_for(lambda: (cli.folder / "simulators").exists() and (cli.folder / "simulators").read_text())
    order(cli.folder, "step raise")
    run.until(lambda status: status["workers"][0]["pid"] != before["workers"][0]["pid"])
    assert not any(alive(int(pid)) for pid in pids.split()) and run.training()["restarts"] == 1
    run.stop()


def test_the_stall_watchdog_sees_through_a_turning_loop(cli):
    run = cli.start(*AWAITED, "env.count=1", "stall_timeout_s=3")
    run.training()
    order(cli.folder, "step await")
    assert run.end(1).summary["error"]["kind"] == "stall"


def test_with_no_lag_they_are_synchronous_and_can_be_evaluated(cli):
    words = ("env.count=6", "algo.rollout_steps=4", "algo.max_policy_lag=0", "model.memory=lstm", "total_steps=480")
    run = cli.run(env("make_awaited_later", "faulty"), *AWAITED[1:], *words, "model.feed_previous=true")
    assert max(row["lag_log_ratio"] for row in run.metrics) < 1e-5 and run.metrics[-1]["unseen"] == 0
    assert len(cli.json("eval", "run")["returns"]) == 10


def test_check_shows_what_a_hung_coroutine_awaits(cli):
    order(cli.folder, "step await")
    assert "await asyncio.Event().wait()" in cli("check", AWAITED[0], "workers.step_timeout_s=1", code=1).stderr
