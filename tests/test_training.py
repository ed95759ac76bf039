"""Training end to end, through real worker processes."""

import gymnasium
import pytest
import torch

import asyncrl
from asyncrl.models.actor_critic import Inputs
from asyncrl.policy.saved import read_tensors
from asyncrl.storage import checkpoints
from tests.envs import TruncationProbe
from tests.harness import env, read_lines

AUDITED = env("Audited", "algorithms")


def test_cartpole_is_learned_with_no_config(cli):
    run = cli.run("CartPole-v1", "total_steps=80000", "seed=1", "deterministic=true")
    assert cli.json("eval", "run")["return_mean"] >= 475
    assert "asyncrl eval run" in run.stderr

    policy, game = asyncrl.load_policy(run.dir), gymnasium.make("CartPole-v1")
    obs, _ = game.reset(seed=0)
    for _ in range(450):
        obs, _, fell, _, _ = game.step(policy.act(obs))
        assert not fell


@pytest.mark.slow
def test_box_actions_are_learned_whatever_the_scales():
    asyncrl.train(env("Target"), dir="run", total_steps=60_000, seed=1, deterministic=True, algo={"rollout_steps": 32})
    assert asyncrl.evaluate("run", episodes=50)["return_mean"] > -5  # the middle action would miss by 25


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("workers", "lag"),
    [
        ({"count": 2, "inference": "local"}, 0),
        ({"count": 2, "inference": "local"}, 2),
        ({"count": 3, "inference": "central"}, 1),
    ],
)
def test_no_step_is_lost_repeated_or_misaligned(tmp_path, workers, lag):
    algo = {"name": AUDITED, "rollout_steps": 7, "minibatch_size": 16, "epochs": 2, "max_policy_lag": lag}
    status = asyncrl.train(
        env("Counting", "counting"), dir="run", env={"count": 5}, workers=workers, algo=algo, total_steps=3500
    )
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert [row["steps"] for row in rows] == [row["audited"] for row in rows] == list(range(35, 3501, 35))
    assert (status["steps"], status["updates"], status["restarts"]) == (3500, 100, 0)
    assert rows[-1]["unseen"] == 0
    assert all(worker["steps"] for worker in status["workers"])
    if lag == 0:
        assert max(row["policy_lag_max"] for row in rows) == 0
        assert max(row["lag_log_ratio"] for row in rows) < 1e-5
    else:
        assert max(row["policy_lag_max"] for row in rows) > 0, "collection never overlapped learning"


@pytest.mark.slow_after_first
@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_truncation_bootstraps_from_the_final_observation(memory):
    algo = {"gamma": 0.5, "normalize_rewards": False, "rollout_steps": 16, "lr": 3e-3}
    asyncrl.train(env("TruncationProbe"), dir="run", total_steps=12_000, seed=0, algo=algo, model={"memory": memory})
    model = asyncrl.load_policy("run").model
    inputs = Inputs(model.encoder.prepare([torch.tensor([TruncationProbe.START, TruncationProbe.GOAL])]))
    if memory == "none":
        assert model(inputs)[1].tolist() == pytest.approx([0.5, 1.0], abs=0.03)
    else:  # GOAL after START is a history that is never trained on, so the truth is the model's own value of it
        sequence = Inputs(
            [inputs.prepared[0][:, None]],
            None,
            torch.zeros(2, 1, 1),
            torch.zeros(2, 1, dtype=bool),
            torch.zeros(1, 128),
        )
        start, then_goal = model(sequence)[1].tolist()
        assert start == pytest.approx(0.5 * then_goal, abs=0.03) and then_goal > 0.5


@pytest.mark.slow
def test_deterministic_runs_repeat_exactly(tmp_path):
    def outcome(name, seed, **kwargs):
        settings = {
            "total_steps": 6000,
            "env": {"count": 5, "kwargs": kwargs},
            "algo": {"rollout_steps": 32, "epochs": 2},
        }
        asyncrl.train(env("GlobalNoise"), dir=name, seed=seed, deterministic=True, **settings)
        tensors = read_tensors(checkpoints.find(tmp_path / name)[0])
        timings = ("time", "elapsed_s", "steps_per_s")
        rows = [
            {k: v for k, v in row.items() if k not in timings} for row in read_lines(tmp_path / name / "metrics.jsonl")
        ]
        return rows, {key: tensor.tolist() for key, tensor in tensors.items()}

    first = outcome("a", 7)
    assert max(row["policy_lag"] for row in first[0]) == 1
    assert outcome("b", 7, delay_s=0.0011) == first, "slow envs are committed one by one"
    assert outcome("c", 8)[1] != first[1]


@pytest.mark.slow
def test_the_first_goal_reached_ends_the_run():
    small = {"env": {"count": 2}, "algo": {"rollout_steps": 4, "epochs": 1}, "total_steps": 10**9}
    status = asyncrl.train(env("Plain"), stop_at_return=10, **small)
    assert (status["state"], status["reason"], status["return_mean"]) == ("finished", "stop_at_return", 10)
    assert status["episodes"] >= 2
    status = asyncrl.train(env("Plain"), stop_at_return=11, max_time_s=6, **small)
    assert (status["state"], status["reason"]) == ("finished", "max_time_s")
