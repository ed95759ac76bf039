"""The best policy is kept, whatever becomes of the run."""

import itertools

import pytest

import asyncrl
from asyncrl.cli.display.text import scores
from asyncrl.storage.best import rank
from tests.harness import QUICK, env


async def test_a_run_that_collapses_keeps_its_best_and_its_requested_checkpoint():
    algo = {"name": env("Collapsing", "keeping"), "mood": "wild", "rollout_steps": 16, "lr": 0.01}
    settings = {"env": {"count": 2, "kwargs": {"delay_s": 0.001}}, "checkpoint": {"every_s": 0.1, "keep": 1}}
    async with asyncrl.start(
        env("Lever", "keeping"), dir="run", algo=algo, total_steps=1280, seed=1, **settings
    ) as run:
        requested = await run.checkpoint()
        assert (await run.wait())["return_mean"] == 0
    assert requested.exists() and len(list(requested.parent.iterdir())) == 3
    assert asyncrl.load_policy("run", trust_code=True).act(0) == 0
    assert asyncrl.load_policy("run", best=True, trust_code=True).act(0) == 1


@pytest.mark.slow
def test_the_time_limit_ends_with_an_evaluation_and_skipped_ones_are_reported(cli):
    words = ("eval={every_steps: 32, episodes: 1}", "env.kwargs={delay_s: 0.002, eval_delay_s: 0.5}")
    run = cli.start(env("Lever", "keeping"), *QUICK, *words)
    run.event("evaluation", after=1)
    cli("set", "run", "max_time_s=1")
    summary = run.end().summary
    assert summary["reason"] == "max_time_s" and summary["evaluation"]["steps"] == summary["steps"]
    evaluations = run.events("evaluation")
    assert len(evaluations) + sum(event["skipped"] for event in evaluations) == summary["updates"]
    assert "for lack of time" in run.stderr


def result(returns, failed):
    mean = sum(returns) / len(returns) if returns else None
    return {"returns": returns, "return_mean": mean, "return_std": 0, "capped": 0, "failed": failed, "error": "Boom"}


def test_fewer_failed_episodes_win_before_the_mean_does():
    worst_first = [{}, {"training_return": 900}]
    worst_first += [{"evaluation": result(*case)} for case in (([20], 2), ([9, 9], 1), ([1, 1, 1], 0), ([2, 2, 2], 0))]
    assert all(rank(worse) < rank(better) for worse, better in itertools.pairwise(worst_first))


@pytest.mark.parametrize(("returns", "expected"), [([5], "2 more failed"), ([], "none of its 2 episodes")])
def test_the_result_line_states_failed_episodes(returns, expected):
    assert expected in scores(result(returns, 2)) and scores(result(returns, 2)).endswith("Boom")
