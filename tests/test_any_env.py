"""Memory, masks, pixels, custom networks and coroutines, through real runs."""

import gymnasium
import numpy as np
import pytest

import asyncrl
from asyncrl.context import Context
from asyncrl.envs.local import LocalEnvs
from asyncrl.models.tensors import to_tensor
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.rollout.data import Shapes, allocate, gather
from tests.envs import MaskedRecall
from tests.harness import env, read_lines
from tests.test_algorithms import build

AUDITED = env("Audited", "algorithms")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("memory", "inference"), [("lstm", "local"), ("gru", "central")])
def test_the_learner_replays_the_actors_memory_exactly(tmp_path, memory, inference):
    """With no lag, any slip in the state across rollouts or episode ends would show as a ratio other than 1."""
    algo = {"name": AUDITED, "rollout_steps": 5, "max_policy_lag": 0, "lr": 0.01, "epochs": 2, "minibatch_size": 10}
    settings = {"model": {"memory": memory, "feed_previous": True}, "workers": {"count": 2, "inference": inference}}
    asyncrl.train(env("Counting", "counting"), dir="run", env={"count": 3}, algo=algo, total_steps=900, **settings)
    rows = read_lines(tmp_path / "run/metrics.jsonl")
    assert max(row["lag_log_ratio"] for row in rows) < 1e-5 and rows[-1]["entropy"] < 1.05


@pytest.mark.slow
def test_memory_and_masks_work_together_in_training_evaluation_and_use():
    settings = {"model": {"memory": "gru"}, "algo": {"rollout_steps": 16}, "workers": {"max_restarts": 0}}
    asyncrl.train(env("MaskedRecall"), dir="run", total_steps=12_000, seed=1, deterministic=True, **settings)
    assert asyncrl.evaluate("run", episodes=30)["return_mean"] == 1

    policy, game = asyncrl.load_policy("run"), MaskedRecall()
    for seed in range(10):
        (obs, info), done = game.reset(seed=seed), False
        policy.reset()
        while not done:
            obs, reward, done, _, info = game.step(policy.act(obs, info["action_mask"]))
        assert reward == 1
    with pytest.raises(ValueError, match="pass mask="):
        policy.act(obs)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("source", ["observation", "method"])
def test_masks_are_found_wherever_the_env_keeps_them(source):
    settings = {"env": {"kwargs": {"source": source}, "count": 4}, "workers": {"max_restarts": 0}}
    assert asyncrl.train(env("MaskedRecall"), total_steps=1024, algo={"epochs": 1}, **settings)["episodes"] > 100


@pytest.mark.slow
def test_pictures_text_and_mixed_actions_are_learned():
    algo = {"rollout_steps": 16, "minibatch_size": 64, "epochs": 4, "lr": 5e-4}
    asyncrl.train(env("Mixed"), dir="run", total_steps=4000, seed=1, env={"count": 8}, algo=algo, deterministic=True)
    assert asyncrl.evaluate("run", episodes=20)["return_mean"] > 1.8  # random play gets 1


@pytest.mark.slow
def test_a_users_encoder_and_wrappers(cli):
    (cli.folder / "mine.py").write_text(
        "import gymnasium, torch\n"
        "class Counter(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.register_buffer('calls', torch.zeros(()))\n"
        "    def forward(self, x):\n"
        "        self.calls = self.calls + self.training\n"
        "        return x\n"
        "def encoder(space):\n"
        "    return torch.nn.Sequential(torch.nn.Linear(space.shape[0], 8), torch.nn.BatchNorm1d(8), Counter())\n"
        "def scaled(env, by):\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda reward: reward * by)\n"
    )
    wrappers = "env.wrappers=[{id: 'mine.py:scaled', kwargs: {by: 3}}, 'gymnasium.wrappers:RecordEpisodeStatistics']"
    words = ("model.encoder=mine.py:encoder", "total_steps=2048", "env.max_episode_steps=5")
    run = cli.run("CartPole-v1", wrappers, *words)
    assert run.summary["return_mean"] == 15 and "Sequential from model.encoder" in run.stderr
    assert "mine.py:encoder" in cli("eval", "run").stderr
    with pytest.raises(asyncrl.CheckpointError, match="trust_code"):
        asyncrl.load_policy(run.dir)
    policy = asyncrl.load_policy(run.dir, trust_code=True)
    assert policy.act(np.zeros(4)) in (0, 1)
    assert policy.model.encoder.module[2].calls == 2 * 8 * 4  # updates, epochs, minibatches


def test_a_truncated_episodes_last_value_continues_its_own_memory():
    """The truth: the value that the final observation gets when it simply follows, with no ending."""
    algorithm, random = build({}, model={"memory": "lstm", "feed_previous": True}), np.random.default_rng(0)
    model = algorithm.model
    store = allocate(Shapes(algorithm.spaces.obs_specs, 1, model.behaviour_size, model.state_size, {}), 7, 3)
    for array in (store.obs[0], store.final_obs[0], store.rewards, store.state):
        array[:] = random.normal(size=array.shape)
    store.actions[:], store.truncated[:] = random.integers(2, size=(7, 3, 1)), random.random((7, 3)) < 0.4
    store.truncated[-1, 0], store.terminated[:] = True, ~store.truncated & (random.random((7, 3)) < 0.2)
    store.terminated[-1, 0] = False
    next_values = model.review(gather(store, range(3)).map(to_tensor))[3]
    for t, b in np.argwhere(store.truncated):
        plain = gather(store, range(3)).map(np.copy)
        plain.obs[0][t + 1, b], plain.truncated[t, b] = store.final_obs[0][t, b], False
        plain.final_obs = [store.final_obs[0][plain.truncated]]
        assert next_values[t, b].item() == pytest.approx(model.review(plain.map(to_tensor))[3][t, b].item(), abs=1e-5)


def opened(source, **settings):
    context = Context.create(asyncrl.Config(env={"id": source, **settings}), 0)
    host = LocalEnvs(Heartbeat(), context.recipe, context.seeds)
    return host, *host.open(0)


@pytest.mark.parametrize(
    ("settings", "steps"), [({}, 200), ({"max_episode_steps": 7}, 7), ({"max_episode_steps": 300}, 300)]
)
def test_a_registered_time_limit_holds_unless_it_is_replaced(settings, steps):
    host, game, rows = opened("Pendulum-v1", **settings)
    truncated = [host.step(game, np.zeros(1), rows)[2] for _ in range(steps)]
    assert game.built.has_limit and truncated == [False] * (steps - 1) + [True]


def test_what_a_factory_sets_on_its_env_counts():
    def make():
        game = gymnasium.make("Pendulum-v1")
        game.action_space, reset = gymnasium.spaces.Box(-0.5, 0.5, (1,)), game.reset
        game.reset = lambda seed: reset(seed=seed)  # with no default
        return game

    host, game, rows = opened(make)
    host.reset(game, rows)
    assert game.spaces.action.leaves[0].high == 0.5
