"""Evaluation, after a run and during it."""

import pytest

import asyncrl
from asyncrl.storage import checkpoints
from tests.faults.common import CENTRAL
from tests.faulty import order
from tests.harness import QUICK, env


@pytest.mark.slow
def test_an_endless_episode_is_capped_and_a_long_one_with_a_limit_is_not(cli):
    cli.run(env("Plain"), *QUICK, "total_steps=32", "env.kwargs.length=null", "eval.max_episode_steps=50")
    assert "2 did not end and were capped" in cli("eval", "run", "--episodes", 2).stdout
    result = cli.json("eval", "run", "--episodes", 2, "env.max_episode_steps=80")
    assert (result["returns"], result["return_std"], result["capped"]) == ([80, 80], 0, 0)


def test_evaluation_survives_a_fault_and_counts_whole_episodes_only(cli):
    cli.run(*CENTRAL, "total_steps=32")
    order(cli.folder, "step segfault")
    result = cli.json("eval", "run", "--episodes", 4)
    assert result["faults"] == 1 and len(result["returns"]) == 4


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_across_pruning_and_resuming(cli):
    words = ("eval={every_steps: 320, episodes: 2}", "checkpoint={every_s: 0.1, keep: 1}", "env.kwargs.delay_s=0.002")
    run = cli.run(env("Plain"), *QUICK, *words, "total_steps=960")
    assert run.summary["evaluation"].items() >= {"steps": 960, "return_mean": 10, "best": True}.items()
    run = cli.run("--resume", "total_steps=1280", "env.kwargs.reward=0.5")
    assert run.summary["evaluation"].items() >= {"steps": 1280, "return_mean": 5, "best": True}.items()
    names = sorted(path.name for path in (run.dir / "checkpoints").iterdir())
    assert names == ["best-before-step-960.ckpt", "best.ckpt", "step-000000001280.ckpt"]
    assert checkpoints.find(run.dir, best=True)[0].meta["progress"]["steps"] == 1280
    assert asyncrl.evaluate(run.dir / "checkpoints" / names[0], episodes=1)["returns"] == [10]
