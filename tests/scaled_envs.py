"""Envs whose numbers have awkward sizes."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """One step: name the sign of the first number, for a reward of 1.

    The observation is shown in another unit and offset. Env 1 gives `wild` as its reward and observation at one step.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, env_index=0, unit=1.0, offset=0, dtype="float32", wild=None, at=3):
        self.observation_space = spaces.Box(-(2**62), 2**62, (2,), np.dtype(dtype))
        self.unit, self.offset, self.wild = unit, offset, wild
        self.countdown = at if env_index == 1 and wild else -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.countdown -= 1
        numbers = self.np_random.uniform(0.2, 1, 2) * self.np_random.choice([-1, 1], 2)
        self.answer = int(numbers[0] > 0)
        self.obs = (numbers * self.unit).astype(self.observation_space.dtype) + self.offset
        if self.countdown == 0:
            self.obs[0] = self.wild
        return self.obs, {}

    def step(self, action):
        return self.obs, self.wild if self.countdown == 0 else float(action == self.answer), True, False, {}


class Push(gymnasium.Env):
    """One step: push by `need` in the direction that is shown. The reward is the miss, negated, in units of `need`."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, need=1.0, bound=1000.0):
        self.need, self.action_space = need, spaces.Box(-bound, bound, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.choice([-1.0, 1.0], 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        return self.obs, -abs(float(action[0]) / self.need - float(self.obs[0])), True, False, {}
