"""Every algorithm on the one runtime."""

import re

import numpy as np
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl import Config, ConfigError
from asyncrl.algorithms import load_algorithm
from asyncrl.algorithms.minibatches import column_groups, joined
from asyncrl.config.sources import from_text
from asyncrl.models.actor_critic import Inputs
from asyncrl.models.tensors import to_tensor
from asyncrl.policy.saved import read_tensors
from asyncrl.rollout.data import Shapes, allocate, gather
from asyncrl.storage import checkpoints
from tests.envs import TruncationProbe
from tests.harness import QUICK, ROOT, env, read_lines
from tests.test_spaces import BOX, checked


def build(algo, observation_space=BOX, action_space=None, envs=4, **more):
    described = checked(observation_space, action_space)[0].spaces
    kind, config = load_algorithm(Config(env={"id": "x", "count": envs}, algo=algo, **more))
    config = config.filled(kind.defaults(config, described))
    return kind(config, described, kind.build_model(config, described), lambda: None)


PROBING_DQN = {"name": "dqn", "target_every": 20}
PROBING_SAC = {"name": "sac", "replay_ratio": 0.125, "initial_temperature": 1e-6, "target_rate": 0.1}


def probe_values(folder):
    checkpoint = checkpoints.find(folder)[0]
    settings = Config(**from_text(checkpoint.meta["config"]))
    action_space = TruncationProbe(**settings.env.kwargs).action_space
    algorithm = build(settings.algo, spaces.Discrete(2), action_space, model=settings.model)
    algorithm.load_state_dict(read_tensors(checkpoint))
    model = algorithm.model
    prepared = model.encoder.prepare([torch.tensor([TruncationProbe.START, TruncationProbe.GOAL])])
    if settings.algo.name == "sac":
        values = algorithm.critics.values.mean(algorithm.critics(prepared, torch.zeros(2, 1))).mean(0)
        return (values / algorithm.scale_rewards(torch.ones(()))).tolist()
    if settings.algo.name == "dqn":
        values = model.values.mean(model.q_of(model(prepared), torch.zeros(2, 1)))
        return (values / algorithm.scale_rewards(torch.ones(()))).tolist()
    return model(Inputs(prepared))[1].tolist()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("algo", "steps"),
    [
        ({"name": "ppo", "objective": "kl", "rollout_steps": 16}, 8192),
        ({"name": "impala"}, 40_960),
        ({"name": "a2c"}, 40_960),
        (PROBING_DQN, 8192),
        ({**PROBING_SAC, "effort": "low"}, 4096),
        pytest.param(
            {**PROBING_DQN, "effort": "medium", "replay_ratio": 0.0625, "minibatch_size": 32},
            8192,
            marks=pytest.mark.slow,
        ),
        pytest.param({**PROBING_SAC, "minibatch_size": 64}, 4096, marks=pytest.mark.slow),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else "",
)
def test_each_passes_the_truncation_probe_across_a_resume(tmp_path, algo, steps):
    algo = {**algo, "gamma": 0.5, "normalize_rewards": False, "lr": 2e-3}
    settings = {"env": {"kwargs": {"continuous": algo["name"] == "sac"}}, "algo": algo, "workers": {"count": 1}}
    asyncrl.train(env("TruncationProbe"), dir="run", total_steps=steps, seed=0, deterministic=True, **settings)
    assert probe_values(tmp_path / "run") == pytest.approx([0.5, 1.0], abs=0.03)

    before = read_tensors(checkpoints.find(tmp_path / "run")[0])
    asyncrl.train(dir="run", resume=True, total_steps=steps + 1024, algo={"lr": 0})
    after = read_tensors(checkpoints.find(tmp_path / "run")[0])
    assert after["optimizer.steps"] > before["optimizer.steps"]
    assert probe_values(tmp_path / "run") == pytest.approx([0.5, 1.0], abs=0.03)

    rows, page = read_lines(tmp_path / "run/metrics.jsonl"), (ROOT / "docs/algorithms.md").read_text()
    counters = {"time", "steps", "updates", "episodes", "elapsed_s", "steps_per_s", "return_mean", "length_mean"}
    assert rows[-1].keys() - counters <= set(re.findall(r"`(\w+)`", page))
    policy = asyncrl.load_policy("run")
    assert TruncationProbe(algo["name"] == "sac").action_space.contains(policy.act(0, sample=True))


@pytest.mark.slow
def test_dqn_keeps_its_replay_ratio_and_masks_across_a_resume(cli):
    words = ("algo={name: dqn, replay_ratio: 0.1, learning_starts: 640, minibatch_size: 16}", "workers.max_restarts=0")
    cli.run(env("MaskedRecall"), *QUICK, *words, "total_steps=1280", "workers.inference=central")
    rows = cli.run("--resume", "total_steps=2560").metrics
    assert [row["steps"] for row in rows] == [row["replay_steps"] for row in rows] == [*range(640, 2561, 32)]
    assert rows[-1]["gradient_steps"] == int(0.1 * (1280 - 608)) + 128
    assert len(cli.json("eval", "run", "--sample")["returns"]) == 10


def test_each_env_explores_at_its_rung_of_the_ladder():
    for envs, expected in ((3, [0.4, 0.4**4.5, 0.4**8]), (1, [0.4**2.4])):
        model, rows = build({"name": "dqn"}, BOX, spaces.Discrete(1000), envs).model, 4000
        obs, state = [torch.zeros(rows, 2)], torch.zeros(rows, 0)
        greedy = model.act(obs, state, None, torch.zeros(rows).long())[0]
        noise = model.noise(rows, torch.Generator().manual_seed(0))
        each_env = torch.arange(envs)[:, None].expand(-1, rows)
        explored = [(model.act(obs, state, noise, as_env)[0] != greedy).float().mean().item() for as_env in each_env]
        assert explored == pytest.approx(expected, rel=0.15, abs=0.002)


def test_sac_densities_are_those_of_a_squashed_gaussian():
    torch.manual_seed(0)
    model, obs = build({"name": "sac"}, BOX, BOX).model, [torch.randn(50, 2)]
    actions, log_prob = model(obs, torch.randn(50, 2))
    mean, log_std = model._gaussian(obs[0])
    normal = torch.distributions.Normal(mean, log_std.exp())
    squashed = torch.distributions.TransformedDistribution(normal, [torch.distributions.TanhTransform()])
    torch.testing.assert_close(log_prob, squashed.log_prob(actions).sum(1), atol=1e-2, rtol=1e-3)


@pytest.mark.slow
def test_ppo_can_count_updates_in_episodes_with_a_cap(tmp_path):
    algo = {"rollout_steps": 5, "epochs": 1, "update_episodes": 4, "max_update_steps": 70}
    for name, length, spacing in (("short", 10, 40), ("endless", None, 70)):
        asyncrl.train(
            env("Plain"), dir=name, env={"count": 2, "kwargs": {"length": length}}, algo=algo, total_steps=280
        )
        assert [row["steps"] for row in read_lines(tmp_path / name / "metrics.jsonl")] == list(
            range(spacing, 281, spacing)
        )


def blank_batch(algorithm, random, first=0):
    """Each final observation equals its step's reward, so that a mix-up shows."""
    model = algorithm.model
    batch = allocate(Shapes(algorithm.spaces.obs_specs, model.action_size, model.behaviour_size, 0, {}), 6, 4)
    batch.rewards[:] = first + np.arange(24).reshape(6, 4)
    batch.truncated[:], batch.final_obs[0][:] = random.random((6, 4)) < 0.3, batch.rewards[..., None]
    batch.actions[:] = random.integers(2, size=(6, 4, 1))
    return gather(batch, range(4)).map(to_tensor)


def test_joining_and_splitting_batches_keeps_final_observations_with_their_steps():
    algorithm, random = build({}), np.random.default_rng(0)
    whole = joined([blank_batch(algorithm, random, 100 * i) for i in range(3)])
    groups = list(column_groups(whole, 18, 1))
    assert sorted(torch.cat([group.rewards.flatten() for group in groups])) == sorted(whole.rewards.flatten())
    for batch in (whole, *groups):
        assert batch.final_obs[0][:, 0].tolist() == batch.rewards[batch.truncated].tolist()


@pytest.mark.parametrize(("lr", "kl_target", "weight"), [(0.0, 0.01, 1 / 1.5), (0.01, 1e-7, 1.5)])
def test_the_kl_weight_moves_towards_its_target(lr, kl_target, weight):
    algorithm = build({"objective": "kl", "lr": lr, "kl_target": kl_target, "epochs": 1})
    assert algorithm.update(blank_batch(algorithm, np.random.default_rng(0)), 0)["kl_weight"].item() == pytest.approx(
        weight
    )


@pytest.mark.parametrize(
    ("algo", "action_space", "more", "expected"),
    [
        ({"name": "dqn"}, BOX, {}, "Use algo.name=sac or ppo"),
        ({"name": "sac"}, spaces.Discrete(2), {}, "Use algo.name=dqn or ppo"),
        ({"name": "sac"}, spaces.Box(0, np.inf, (1,)), {}, "needs bounded actions"),
        ({"name": "dqn", "relabel_goals": True}, None, {"model": {"memory": "lstm"}}, "not work with model.memory"),
        ({"name": f"{ROOT}/examples/reinforce.py:Reinforce", "baseline": 1}, None, {}, "mean algo.baseline_weight"),
    ],
)
def test_a_misfit_is_refused_with_the_way_out(algo, action_space, more, expected):
    with pytest.raises(ConfigError, match=expected):
        build(algo, BOX, action_space, **more)


def test_a_replay_larger_than_memory_is_refused(cli):
    words = ("algo.name=dqn", "algo.replay_size=1e8", "algo.replay_memory_mb=1e9", "env.kwargs.size=10000")
    assert "Lower algo.replay_size" in cli.run(env("Plain"), *words, code=2).stderr


@pytest.mark.slow
def test_a_users_algorithm_learns(cli):
    words = (f"algo.name={ROOT}/examples/reinforce.py:Reinforce", "algo.lr=5e-3", "algo.baseline_weight=0.4")
    run = cli.run("CartPole-v1", *words, "total_steps=60000", "seed=1", "deterministic=true")
    assert cli.json("eval", "run")["return_mean"] > 100  # random play gets 22
    assert "baseline_weight: 0.4" in (run.dir / "config.yaml").read_text()
