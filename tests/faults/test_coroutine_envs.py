"""Hundreds of coroutine envs in one worker, failing one at a time, with every batch audited."""

import pytest

from tests.faults.common import AWAITED, source_line
from tests.faulty import order
from tests.harness import Cli

pytestmark = pytest.mark.xdist_group("coroutine envs")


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
