"""An env's own vector form, under each of Gymnasium's rules for resetting."""

import pytest

import asyncrl
from tests.counting import episode_length
from tests.harness import env, read_lines


@pytest.mark.slow_after_first
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_only_real_transitions_are_stored(tmp_path, mode):
    algo = {"name": env("Audited", "algorithms"), "rollout_steps": 7, "epochs": 1}
    settings = {"count": 5, "vector": True, "kwargs": {"mode": mode}}
    status = asyncrl.train(
        env("vector", "counting"), dir="run", env=settings, workers={"count": 2}, algo=algo, total_steps=2100
    )
    last = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    assert (last["audited"], last["unseen"], status["restarts"]) == (2100, 0, 0)
    episodes = (2, 4, 6, 8) if mode == "SameStep" else (2, 3, 4, 5)  # its own reset starts one that is never played
    assert asyncrl.evaluate("run", episodes=4)["lengths"] == [episode_length(0, episode) for episode in episodes]


def test_a_nan_in_a_vector_names_its_env(cli):
    words = ("env.vector=true", "env.count=4", "env.kwargs.poisoned=2", "workers.max_restarts=0")
    error = cli.run(env("vector", "counting"), *words, code=1).summary["error"]
    assert (error["kind"], error["env"]) == ("bad_data", 2)
    assert "observation[6] is NaN" in error["message"]


@pytest.mark.slow
def test_gymnasiums_own_cartpole_is_learned(cli):
    cli.run("CartPole-v1", "env.vector=true", "total_steps=30000", "seed=1", "deterministic=true")
    assert cli.json("eval", "run", "--episodes", "3")["return_mean"] > 150


def test_an_env_with_no_vector_form_is_refused(cli):
    assert "has no vector form" in cli.run("Pendulum-v1", "env.vector=true", code=2).stderr
