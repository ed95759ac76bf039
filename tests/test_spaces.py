"""Any space: observations arrive unchanged, actions are inside their space, and wrong data is refused."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl import Config, ConfigError
from asyncrl.algorithms.ppo import PPO
from asyncrl.envs.actions import ActionDecoder
from asyncrl.envs.build import Built
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.describe import describe, to_gymnasium
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import BadData
from asyncrl.models.encoders import Encoder
from asyncrl.models.tensors import to_tensor
from asyncrl.rollout.data import Shapes, allocate, gather
from asyncrl.seeds import Seeds

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)
float_bounds = st.sampled_from([(-1, 1), (0.1, 0.3), (-np.inf, np.inf), (5, np.inf), (-np.inf, -2), (-3, 6e4), (2, 2)])
whole_types = st.sampled_from([np.uint8, np.int8, np.uint16, np.int32, np.int64])
leaves = st.one_of(
    st.builds(
        lambda b, shape, dtype: spaces.Box(*b, shape, dtype),
        float_bounds,
        shapes,
        st.sampled_from([np.float16, np.float32, np.float64]),
    ),
    st.builds(lambda shape, dtype: spaces.Box(3, 100, shape, dtype), shapes, whole_types),
    st.builds(lambda shape: spaces.Box(0, 1, shape, bool), shapes),
    st.builds(spaces.Discrete, st.sampled_from([1, 2, 7, 2000]), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 4, (2, 3)])),
    st.builds(
        lambda sizes, start: spaces.MultiDiscrete(sizes, start=np.full(np.shape(sizes), start)),
        st.sampled_from([[3], [2, 2, 5], [[2, 3], [4, 4]]]),
        st.integers(-2, 2),
    ),
)
trees = st.recursive(
    leaves,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), parts, min_size=1).map(lambda named: spaces.Dict(list(named.items())))
    ),
    max_leaves=5,
)


class Stub:
    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)

    def step(self, action): ...

    def reset(self): ...


def checked(observation_space, action_space=None, info=None):
    env = CheckedEnv(Built(Stub(observation_space, action_space), False, None, False), 0, (None, info))
    return env, env.spaces.new_rows(1)


def shuffled(value):
    if isinstance(value, dict):
        return {key: shuffled(value[key]) for key in reversed(value)}
    return tuple(map(shuffled, value)) if isinstance(value, tuple) else value


@given(trees, trees, st.sampled_from(["none", "lstm", "gru"]), st.integers(0, 1000))
@settings(max_examples=60)
@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_any_spaces_are_stored_whole_acted_in_and_learned_from(observation_space, action_space, memory, seed):
    env, _ = checked(observation_space, action_space)
    described = Spaces(json.loads(json.dumps(env.spaces.description)))
    config = Config(env={"id": "x", "count": 2}, model={"memory": memory, "feed_previous": memory == "gru"})
    config = config.filled({**PPO.defaults(config, described), "algo.epochs": 1})
    torch.manual_seed(seed)
    observation_space.seed(seed)
    model = PPO.build_model(config, described)
    sizes = Shapes(described.obs_specs, model.action_size, model.behaviour_size, model.state_size, {})
    slot, state = allocate(sizes, 3, 2), torch.zeros(2, model.state_size)
    for t in range(4):
        rows = [leaf[t] for leaf in slot.obs]
        for i in range(2):
            sent = observation_space.sample()
            env.accept_step((shuffled(sent), 0.0, False, False, {}), rows, i)
            arrived = described.observation.assemble([row[i, ...] for row in rows])
            np.testing.assert_equal(arrived, sent)
            assert to_gymnasium(described.observation).contains(arrived)
        if t < 3:
            with torch.no_grad():
                noise = model.head.noise(2, torch.default_generator) * 10.0**t
                raw, behaviour, state = model.act([to_tensor(row) for row in rows], state, noise, torch.arange(2))
            slot.actions[t], slot.behaviour[t] = raw, behaviour
            assert all(map(action_space.contains, ActionDecoder(described)(raw.numpy())))
    metrics = PPO(config, described, model, lambda: None).update(gather(slot, [0, 1]).map(to_tensor), 0)
    assert all(np.isfinite(float(value)) for value in metrics.values())


BOX = spaces.Box(-1, 1, (2,), np.float32)
NESTED = spaces.Dict(arm=spaces.Dict(angle=BOX), count=spaces.Box(0, 255, (1,), np.uint8), mode=spaces.Discrete(3))
GOOD = {"arm": {"angle": [0.5, 7]}, "count": np.array([3.0]), "mode": np.int32(2), "extra": object()}


def test_ordinary_liberties_are_accepted():
    env, rows = checked(NESTED)
    assert env.accept_step((GOOD, np.float32(2), np.False_, 1, None), rows, 0) == (2.0, False, True)
    assert [row.tolist() for row in rows] == [[[0.5, 7]], [[3]], [2]]
    assert env.accept_step((GOOD, np.array(1), True, True, {}), rows, 0) == (1.0, True, False)


@pytest.mark.parametrize(
    ("obs", "rest", "expected"),
    [
        ({"arm": {"angle": 0.5}}, (), "observation['arm']['angle'] has shape (), expected (2,)"),
        ({"arm": {"angle": [[0, 0], [0, 0]]}}, (), "has shape (2, 2), expected (2,)"),
        ({"arm": {"angle": [0, None]}}, (), "is [0, None], expected numbers"),
        ({"arm": {"angle": ["0", "1"]}}, (), "expected numbers"),
        ({"arm": {"angle": [0, 1e300]}}, (), "observation['arm']['angle'][1] is inf"),
        ({"arm": {"angel": [0, 0]}}, (), "observation['arm']['angle'] is missing; found keys ['angel']"),
        ({"count": [0.5]}, (), "has dtype float64, expected uint8, which cannot hold 0.5"),
        ({"count": [256]}, (), "cannot hold 256"),
        ({"mode": 3}, (), "observation['mode'] is 3, expected Discrete int64 from 0 to 2"),
        ({"mode": float("nan")}, (), "cannot hold nan"),
        ({}, (None, False), "reward is None"),
        ({}, (np.ones(2), False), "expected one number"),
        ({}, (1e39, False), "reward is 1e+39"),
        ({}, (0.0, "no"), "terminated is 'no'"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_wrong_data_is_named(obs, rest, expected):
    env, rows = checked(NESTED)
    with pytest.raises(BadData) as caught:
        env.accept_step(({**GOOD, **obs}, *(rest or (0.0, False)), False, {}), rows, 0)
        env.check_values(rows, 0)
    assert expected in str(caught.value) and "at step 1" in str(caught.value)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [([1, 0], "has 2 entries, expected 5"), (([0, 0], [0, 0, 0]), "allows no action"), ([0.5] * 5, "0 and 1")],
)
def test_wrong_masks_are_named(mask, expected):
    env, rows = checked(BOX, spaces.MultiDiscrete([2, 3]), {"action_mask": None})
    with pytest.raises(BadData, match=expected):
        env.accept_step(([0, 0], 0.0, False, False, {"action_mask": mask}), rows, 0)


def test_a_mask_is_never_silently_ignored_or_invented():
    env, rows = checked(BOX)
    with pytest.raises(BadData, match=r"Return it from reset\(\) as well"):
        env.accept_step(([0, 0], 0.0, False, False, {"action_mask": [1, 0]}), rows, 0)
    env, rows = checked(BOX, info={"action_mask": [1, 0]})
    assert env.accept_step(([0, 0], 0.0, True, False, {}), rows, 0)[1]
    with pytest.raises(BadData, match="is missing"):
        env.accept_step(([0, 0], 0.0, False, False, {}), rows, 0)


def test_an_unsupported_space_is_refused_by_field():
    with pytest.raises(ConfigError, match=r"observation\['orders'\] space is Sequence.*env.wrappers"):
        checked(spaces.Dict(orders=spaces.Sequence(BOX)))


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), "Nature CNN over 84x84x4"),
        (spaces.Box(0, 255, (96, 64, 3), np.uint8), "Nature CNN over 96x64x3"),
        (spaces.Box(0, 255, (4, 64, 64, 3), np.uint8), "Nature CNN over 64x64x12"),
        (spaces.Box(0, 255, (48, 48), np.uint8), "Nature CNN over 48x48x1"),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), "small CNN over 7x7x3"),
        (spaces.Box(0, 1, (8, 8, 111), bool), "small CNN over 8x8x111"),
        (spaces.Box(-1, 1, (30, 2)), "standardised"),
        (spaces.Discrete(500), "one-hot"),
        (spaces.Discrete(100_000), "embedding"),
        (spaces.Text(20), "embedding of its first 32 words and signs"),
    ],
)
def test_the_encoder_follows_the_space(space, expected):
    described = Spaces({"observation": describe(space, "observation"), "action": describe(BOX, "action"), "mask": None})
    encoder = Encoder(described.observation.leaves, Config(env="x").model)
    assert encoder.summary == f"observation: {expected}"
    assert encoder(encoder.prepare([to_tensor(rows) for rows in described.new_rows(2)])).shape == (2, encoder.size)


def test_neighbouring_seeds_share_no_stream():
    paths = [(resume, env, restart) for resume in range(3) for env in range(8) for restart in range(3)]
    streams = [int(Seeds(seed, path)) for seed in range(8) for path in paths]
    assert len(set(streams)) == len(streams)
