"""Memory: its unrolling against torch's own layers, and the sequences that a replay gives it."""

from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncrl
from asyncrl.config.schema import ModelConfig
from asyncrl.learner.fast.arguments import copied, tensors_in
from asyncrl.learner.fast.recorded import RecordedStep
from asyncrl.models.memory import Memory, features_of
from asyncrl.models.tensors import to_tensor
from asyncrl.replay.sequences import SequenceReplay
from asyncrl.rollout.data import Shapes, allocate, gather
from tests.harness import ROOT
from tests.test_algorithms import build
from tests.test_compile import MIXED, NUMBERS, first_step
from tests.test_replay import Streams, seeds


@given(seeds, st.sampled_from(["gru", "lstm"]), st.integers(1, 20), st.integers(1, 9), st.integers(1, 3))
@settings(max_examples=40)
def test_unrolling_gives_the_outputs_and_gradients_of_single_steps(seed, kind, size, steps, columns):
    torch.manual_seed(seed)
    memory = Memory(ModelConfig(memory=kind, memory_size=size, feed_previous=True), 2, 1)
    for parameter in memory.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    features, previous = torch.randn(steps, columns, 2, requires_grad=True), torch.randn(steps, columns, 2)
    starts, first = torch.rand(steps, columns) < 0.3, torch.randn(columns, memory.core_size)
    core, expected = first, []
    for t in range(steps):
        core = core * ~starts[t, :, None] if t else core
        output, core = memory.step(features[t], torch.cat([core, previous[t]], 1))
        expected.append(output)
    weights = torch.randn(steps, columns, size)
    found, wanted = (
        [outputs, *torch.autograd.grad((outputs * weights).sum(), [features, *memory.parameters()])]
        for outputs in (memory.unroll(features, previous, starts, first), torch.stack(expected))
    )
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "action_space"), [("ppo", spaces.Discrete(3)), ("dqn", spaces.Discrete(3)), ("sac", NUMBERS)]
)
def test_a_recorded_step_follows_episodes_that_start_elsewhere(name, action_space):
    model = {"memory": "gru", "memory_size": 4, "feed_previous": True, "hidden": [8]}
    (plain, arguments), (taped, _) = (first_step({"name": name}, NUMBERS, action_space, model=model) for _ in range(2))
    taped.load_state_dict(plain.state_dict())
    arguments[0].fill_(1e-3)
    recorded = RecordedStep(taped, arguments)
    plain.gradient_step(*copied(arguments))
    assert recorded.repeatable
    for _ in range(3):
        starts = (arguments[1] if name == "ppo" else arguments[1].history).starts
        starts.copy_(torch.rand(starts.shape) < 0.2)
        torch.testing.assert_close(recorded(tensors_in(arguments)), plain.gradient_step(*copied(arguments)))
    torch.testing.assert_close(taped.state_dict(), plain.state_dict())


def filled(seed, steps, length, n, capacity, batches=20):
    streams, replay = Streams(seed, steps), SequenceReplay(length, capacity, 0.9, n)
    for _ in range(batches):
        replay.prioritize(replay.add(streams.batch()), streams.random.random())
    return streams, replay


@given(seeds, st.integers(1, 6), st.integers(1, 6), st.integers(1, 4), st.sampled_from([100, 10_000]))
def test_a_sequence_is_what_really_led_up_to_each_transition(seed, steps, length, n, capacity):
    streams, replay = filled(seed, steps, length, n, capacity)
    places, history = replay.sample_sequences(50, streams.random)
    drawn, serials = replay.read(places), history.obs[0]
    for whole, now, following in zip(history.obs, drawn.obs, drawn.next_obs, strict=True):
        rows = whole.reshape(-1, *whole.shape[2:])
        assert (rows[history.now] == now).all() and (rows[history.following] == following).all()
    followers = {after for _, after in streams.history.values()}
    for row, column in zip(*np.divmod(history.following, serials.shape[1]), strict=True):
        while not history.starts[row, column]:
            before = serials[row - 1, column]
            assert streams.history[before] == (history.last_rewards[row, column], serials[row, column])
            assert history.last_actions[row, column, 0] == before
            row -= 1
        assert (history.obs[1][row, column] == streams.leaves(serials[row, column])[1]).all()
        assert row == 0 or capacity == 100 or serials[row, column] not in followers, "the burn-in was cut short"


def test_every_step_is_learned_from_equally_often_wherever_it_lies_in_its_episode():
    streams, replay = filled(0, 6, 8, 3, 10_000, batches=8)
    counts = Counter(replay.read(replay.sample_sequences(400_000, streams.random)[0]).obs[0].tolist())
    assert counts.keys() == streams.history.keys()
    np.testing.assert_allclose(list(counts.values()), 400_000 / len(counts), rtol=0.12)


@pytest.mark.parametrize(("name", "action_space"), [("dqn", spaces.MultiDiscrete([2, 3])), ("sac", NUMBERS)])
def test_learning_sees_the_memory_that_acting_had(name, action_space):
    torch.manual_seed(0)
    settings = {"name": name, "sequence_steps": 6, "minibatch_size": 60, "learning_starts": 10**6}
    algorithm = build(settings, MIXED, action_space, model={"memory": "lstm", "feed_previous": True})
    model, shapes = algorithm.model, algorithm.spaces.obs_specs
    store = allocate(Shapes(shapes, model.action_size, 0, model.state_size, {}), 6, 4)
    batch, state, acted = gather(store, range(4)).map(to_tensor), torch.zeros(4, model.state_size), {}
    for leaf in batch.obs:
        leaf.copy_(torch.randint(3, leaf.shape))
    batch.rewards.normal_()
    batch.envs[:], batch.terminated[:] = torch.arange(4), torch.rand(6, 4) < 0.2
    for t in range(6):
        obs = [leaf[t] for leaf in batch.obs]
        acted |= zip(batch.rewards[t].tolist(), model.acting_features(obs, state)[0], strict=True)
        with torch.no_grad():
            batch.actions[t], _, state = model.act(obs, state, model.noise(4, torch.default_generator), batch.envs)
        state[:, -1] = batch.rewards[t]
        state[batch.terminated[t]] = 0
    algorithm._store(batch)
    (drawn,), (places,), _ = algorithm._draw(1, np.random.default_rng(0))
    expected = torch.stack([acted[reward] for reward in algorithm.replay._rewards[places].tolist()])
    found = features_of(model.encoder, model.memory, algorithm.readings(drawn)[0])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_a_cue_is_remembered_through_a_replay_and_a_resume(name):
    algo = {"name": name, "effort": "low", "sequence_steps": 4, "minibatch_size": 64, "replay_ratio": 0.25}
    cue = {"id": f"{ROOT}/tests/memory_envs.py:Cue", "kwargs": {"box": name == "sac"}, "count": 4}
    settings = {"model": {"memory": "gru", "memory_size": 16}, "workers": {"count": 1}, "deterministic": True}
    asyncrl.train(env=cue, algo=algo, total_steps=2048, seed=1, dir="run", **settings)
    assert asyncrl.train(dir="run", resume=True, total_steps=4096)["metrics"]["replay_steps"] >= 4096
    policy = asyncrl.load_policy("run")
    for sign in (-1, 1):
        policy.reset()
        *_, answer = [policy.act(np.float32(obs)) for obs in ([sign, 0], [0, 0], [0, 0], [0, 1])]
        assert (np.sum(answer) > 0) == (sign > 0)
    if name == "sac":
        with pytest.raises(ValueError, match="gives no values"):
            policy.value(np.zeros(2))
