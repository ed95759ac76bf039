"""Envs for the vector env's tests."""

import asyncio
import copy
import enum
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces

from tests import counting, faulty

SPACES = {
    "box": spaces.Box(-1, 1, (2, 3), np.float32),
    "discrete": spaces.Discrete(5, start=-2),
    "text": spaces.Text(6),
    "nested": spaces.Dict(
        [
            ("picture", spaces.Box(0, 255, (4, 4), np.uint8)),
            ("choices", spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Text(4), spaces.MultiBinary(3)])),
            ("list", spaces.Sequence(spaces.Discrete(4))),
            ("stack", spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True)),
            ("graph", spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
            ("either", spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (1,), np.float64)])),
        ]
    ),
}


class Colour(enum.Enum):
    RED = 1


class Everything(gymnasium.Env):
    """All that it returns depends on every call that it has had, and its infos vary in their keys and types."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, space, env_index):
        self.observation_space, self.action_space = (copy.deepcopy(SPACES[space]) for _ in range(2))
        self.np_random = np.random.default_rng(env_index)
        self.calls, self.level = 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {**self._info(), "options": repr(options)}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.15
        info = {**self._info(), "action": f"{type(action)} {action!r} {getattr(action, 'dtype', '')}"}
        return self._observe(), np.float32(self.level + self.np_random.random()), terminated, truncated, info

    def render(self):
        return np.full((2, 2, 3), self.calls % 256, np.uint8)

    def raise_level(self, by, times=1):
        self.level += by * times
        return self.level

    def _observe(self):
        self.calls += 1
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample()

    def _info(self):
        x = self.np_random.random()
        options = {
            "calls": self.calls,
            "float": x,
            "wide": np.float64(x),
            "narrow": np.float32(x),
            "flag": x < 0.5,
            "numpy flag": np.bool_(x < 0.5),
            "mixed": x if x < 0.5 else 3,
            "array": np.array([[x, 1]], np.float32).T,
            "nested": {"x": x, "deeper": {"name": str(x)}},
            "object": [None, Colour.RED],
        }
        return {key: value for key, value in options.items() if self.np_random.random() < 0.7}


class AwaitedEverything(Everything):
    async def reset(self, **arguments):
        await asyncio.sleep(0)
        return super().reset(**arguments)

    async def step(self, action):
        await asyncio.sleep(0.001 * (self.calls % 2))
        return super().step(action)

    async def raise_level(self, by, times=1):
        return super().raise_level(by, times)


class Faulty(faulty.Faulty):
    level = 0

    def __init__(self, env_index):
        super().__init__(env_index, delay_s=0)
        self.pid = os.getpid()

    def step(self, action):
        *outcome, last = super().step(action)
        return *outcome, {} if len(outcome) == 4 else last

    def set_level(self, level):
        self.obey("call")
        self.level = level


class AwaitedFaulty(faulty.AwaitedFaulty):
    async def step(self, action):
        return *(await super().step(action))[:4], {}


class Gated(gymnasium.Env):
    """Env 0's steps last until a file named `open` exists."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(100)

    def __init__(self, env_index):
        self.index = env_index

    def reset(self, *, seed=None, options=None):
        return np.array([self.index, 0], np.float32), {}

    def step(self, action):
        while self.is_held():
            time.sleep(0.01)
        return np.array([self.index, action], np.float32), 1.0, False, False, {"index": self.index}

    def is_held(self):
        return self.index == 0 and not (faulty.HOME / "open").exists()


class AwaitedGated(Gated):
    async def step(self, action):
        while self.is_held():
            await asyncio.sleep(0.01)
        return super().step(action)


class MaskedFaulty(Faulty):
    def action_masks(self):
        self.obey("call")
        return np.array([True, True, self.state[counting.STEP] == 0])


class MasksInInfo(Faulty):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": np.array([1, 1, 1], np.int8)}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.array([1, 1, 0], np.int8)}
