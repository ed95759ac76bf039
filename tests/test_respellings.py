"""However an env spells its output, the rollout is that of the clean spelling, as long as the meaning is clear."""

import functools
import json
from collections import OrderedDict
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from asyncrl.envs.actions import ActionDecoder, random_raw_action, with_python_ints
from asyncrl.errors import BadData
from tests.driving import collect, local
from tests.test_spaces import BOX, checked, trees


def with_gradient(value):
    return torch.tensor(np.asarray(value, float), requires_grad=True)


def ragged(value):
    """Every other element in an array of its own."""
    return [np.array([part]) if i % 2 else part for i, part in enumerate(np.atleast_1d(value))]


NUMBERS = {
    "list": lambda value: np.asarray(value).tolist(),
    "float64": lambda value: np.asarray(value, float),
    "object": lambda value: np.asarray(value).astype(object),
    "leading axis": lambda value: np.asarray(value)[None],
    "trailing axis": lambda value: np.asarray(value)[..., None],
    "squeezed": lambda value: np.squeeze(value)[()],
    "in a tuple": lambda value: (value,),
    "ragged": ragged,
    "tensor": lambda value: torch.tensor(np.asarray(value)),
    "gradient": with_gradient,
    "bfloat16": lambda value: with_gradient(value).bfloat16(),
    "gradients in a list": lambda value: [with_gradient(part) for part in np.atleast_1d(value)],
    "decimal": lambda value: np.frompyfunc(Decimal, 1, 1)(np.asarray(value, float)),
    "fraction": lambda value: np.frompyfunc(Fraction, 1, 1)(np.asarray(value, float)),
}
EMPTY = {"None": None, "dict": {}, "list": [], "tuple": (), "array": np.zeros(0)}
SPELLINGS = {
    **dict.fromkeys(("row", "one", "grid", "mode", "bits", "reward"), NUMBERS),
    **{
        flag: NUMBERS | {f"empty {name}": lambda value, empty=empty: value or empty for name, empty in EMPTY.items()}
        for flag in ("terminated", "truncated")
    },
    "text": {"list": lambda text: [text], "array": np.array},
    "mask": NUMBERS
    | {
        "parts": lambda mask: (mask[:2], list(mask[2:])),
        "an idle part": lambda mask: mask & [True, True, *[not mask[2:].all()] * 3],
    },
    "info": {"proxy": MappingProxyType} | {name: lambda info, empty=empty: empty for name, empty in EMPTY.items()},
    "observation": {"reordered": lambda obs: OrderedDict(reversed(obs.items())), "more": lambda obs: {**obs, 1: None}},
    "terminal": {
        "None": lambda obs: None,
        "NaN": lambda obs: {**obs, "row": np.full(3, np.nan)},
        "shape": lambda obs: {**obs, "row": np.zeros(2)},
        "range": lambda obs: {**obs, "mode": -1},
    },
    "result": {"list": list},
}


class Game(gymnasium.Env):
    """`spelling` names a spelling for some fields. The numbers are few and exact, so that each spelling holds them."""

    observation_space = spaces.Dict(
        row=spaces.Box(-9, 9, (3,)),
        one=spaces.Box(-9, 9, (1,)),
        grid=spaces.Box(0, 9, (2, 1, 3), np.uint8),
        mode=spaces.Discrete(4),
        bits=spaces.MultiBinary(2),
        text=spaces.Text(9),
    )
    action_space = spaces.MultiDiscrete([2, 3])

    def __init__(self, spelling, env_index=0):
        self.spelling, self.random = spelling, np.random.default_rng(env_index)

    def spell(self, field, value):
        return SPELLINGS[field][self.spelling[field]](value) if field in self.spelling else value

    def look(self):
        draw = self.random.integers
        obs = {
            "row": np.float32(draw(-8, 8, 3) / 4),
            "one": np.float32(draw(-8, 8, 1) / 4),
            "grid": np.uint8(draw(9, size=(2, 1, 3))),
            "mode": int(draw(4)),
            "bits": np.int8(draw(2, size=2)),
            "text": f"go {draw(9)}",
        }
        self.action_masks = self.spell("mask", np.array([True, draw(2), True, True, draw(2)], bool))
        return self.spell("observation", {key: self.spell(key, value) for key, value in obs.items()})

    def reset(self, seed=None, options=None):
        return self.spell("result", (self.look(), self.spell("info", {})))

    def step(self, action):
        obs, (terminated, truncated) = self.look(), (self.random.random(2) < 0.2).tolist()
        obs = self.spell("terminal", obs) if terminated else obs
        outcome = {"reward": action.sum() / 2, "terminated": terminated, "truncated": truncated, "info": {}}
        return self.spell("result", (obs, *(self.spell(field, value) for field, value in outcome.items())))


class AwaitedGame(Game):
    async def step(self, action):
        return super().step(action)


class Games:
    """A vector env that only gathers what its envs say, so that each spelling reaches the driver."""

    single_observation_space, single_action_space = Game.observation_space, Game.action_space

    def __init__(self, num_envs, spelling):
        self.num_envs, self.games = num_envs, [Game(spelling, index) for index in range(num_envs)]
        self.ended = [False] * num_envs

    def action_masks(self):
        return [game.action_masks for game in self.games]

    def gathered(self, observations):
        return {key: [obs and obs[key] for obs in observations] for key in self.single_observation_space}

    def reset(self, seed=None):
        observations, infos = zip(*(game.reset() for game in self.games), strict=True)
        return self.gathered(observations), list(infos)

    def step(self, actions):
        results = [
            (game.reset()[0], 0.0, False, False, {}) if ended else game.step(action)
            for game, action, ended in zip(self.games, actions, self.ended, strict=True)
        ]
        observations, *rest = map(list, zip(*results, strict=True))
        self.ended = [is_true(terminated) or is_true(truncated) for _, _, terminated, truncated, _ in results]
        return self.gathered(observations), *rest

    def close(self): ...


def is_true(flag):
    if isinstance(flag, list | tuple) or getattr(flag, "ndim", 0):
        return any(map(is_true, flag))
    return bool(flag)


KINDS = {"plain": Game, "coroutine": AwaitedGame, "vector": Games}


@functools.cache
def rollout(kind, *spelling):
    envs = local(KINDS[kind], kwargs={"spelling": dict(spelling)}, vector=kind == "vector")
    return vars(collect(envs, 3, 12))


@pytest.mark.parametrize("kind", KINDS)
@given(st.fixed_dictionaries({}, optional={key: st.sampled_from(list(ways)) for key, ways in SPELLINGS.items()}))
@settings(max_examples=25)
def test_any_mix_of_respellings_gives_the_clean_rollout(kind, spelling):
    clean = rollout(kind)
    assert clean["terminated"].sum() > 2 and clean["truncated"].sum() > 2 and not clean["obs"][-1].all()
    np.testing.assert_equal(rollout(kind, *spelling.items()), clean)


@pytest.mark.parametrize("kind", ["plain", "vector"])
def test_each_respelling_gives_the_clean_rollout(kind):
    for turn in range(max(map(len, SPELLINGS.values()))):
        spelling = [(field, list(ways)[turn % len(ways)]) for field, ways in SPELLINGS.items()]
        np.testing.assert_equal(rollout(kind, *spelling), rollout(kind), err_msg=str(spelling))


@given(trees, st.integers(0, 99))
@settings(max_examples=40)
@pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:.*multi-dimensional MultiDiscrete")
def test_an_action_has_the_type_of_a_sample(space, seed):
    def types(value):
        if isinstance(value, dict):
            return [(key, types(part)) for key, part in value.items()]
        return tuple(map(types, value)) if isinstance(value, tuple) else (type(value), value.dtype, value.shape)

    described = checked(BOX, space)[0].spaces
    # Gymnasium samples a scalar from a Box of one whole number, but holds only an array to be inside it.
    assume(not any(x.kind == "Box" and not x.shape and x.dtype.kind in "iub" for x in described.action.leaves))
    action = ActionDecoder(described)(random_raw_action(described, None, np.random.default_rng(seed)))[0]
    assert types(action) == types(space.sample())


@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi-v4", "Blackjack-v1", "CliffWalking-v1"])
def test_toy_text_envs_take_such_actions(name):
    assert collect(local(name), 1, 20).actions.any()


def test_a_loaded_policys_choice_suits_both_json_and_an_env_that_expects_numpy():
    action = with_python_ints({"gear": np.int64(2)})
    assert json.dumps(action) == '{"gear": 2}' and action["gear"].item() == 2


@pytest.mark.parametrize("last", [None, [np.nan, 0], [0, 0, 0]])
def test_only_a_terminated_step_may_have_an_invalid_observation(last):
    env, rows = checked(BOX)
    for obs in ([0.5, 1], last):
        assert env.accept_step((obs, 1.0, True, False, {}), rows, 0) == (1.0, True, False)
        assert rows[0].tolist() == [[0.5, 1]]
    with pytest.raises(BadData, match="observation"):
        env.accept_step((last, 1.0, False, True, {}), rows, 0)
        env.check_values(rows, 0)


@pytest.mark.parametrize(
    ("field", "wrong", "expected"),
    [
        ("row", lambda row: row[:1], r"has shape \(1,\), expected \(3,\)"),
        ("row", lambda row: row.astype(str).astype(object), "expected numbers"),
        ("row", lambda row: np.array([None, 0, 0]), "expected numbers"),
        ("row", lambda row: row * 1j, "expected numbers"),
        ("grid", np.ravel, r"has shape \(6,\)"),
        ("grid", np.transpose, r"has shape \(3, 1, 2\)"),
        ("grid", lambda grid: grid + 0.5, "cannot hold"),
        ("mode", lambda mode: [mode + 4], "from 0 to 3"),
        ("text", lambda text: [text, text], "expected text"),
        ("reward", lambda reward: None, "reward"),
        ("reward", lambda reward: np.array(["1"]), "reward"),
        ("reward", lambda reward: with_gradient([1, 2]), "reward"),
        ("truncated", lambda flag: {"score": 1}, "truncated"),
        ("truncated", lambda flag: 0.5, "truncated"),
        ("terminated", lambda flag: [flag, flag], "terminated"),
        ("mask", lambda mask: mask & False, "allows no action"),
    ],
)
@pytest.mark.parametrize("kind", ["plain", "vector"])
def test_what_has_no_clear_meaning_is_refused_by_field(monkeypatch, kind, field, wrong, expected):
    monkeypatch.setitem(SPELLINGS[field], "wrong", wrong)
    with pytest.raises((BadData, SystemExit), match=expected):
        rollout.__wrapped__(kind, (field, "wrong"))
