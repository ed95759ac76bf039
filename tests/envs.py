"""Small envs with known answers."""

import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class TruncationProbe(gymnasium.Env):
    """Episodes last one step, from START or from GOAL.

    GOAL pays 1 and terminates (and, to mislead, is truncated too). START pays 0 and is truncated in GOAL. So
    V(GOAL) = 1 and V(START) = gamma. Without bootstrapping V(START) would be 0, and bootstrapping from the next
    episode's first observation would make it gamma / (2 - gamma).
    """

    START, GOAL = 0, 1
    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(2))
        return self.place, {}

    def step(self, action):
        return self.GOAL, float(self.place == self.GOAL), self.place == self.GOAL, True, {}


class Target(gymnasium.Env):
    """Match a far-off observation with an action in a lopsided range. It spoils the action that it is given."""

    observation_space = spaces.Box(5000, 5100, (1,), np.float64)
    action_space = spaces.Box(100, 200, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(0, 100, 1)
        return 5000 + self.goal, {}

    def step(self, action):
        assert self.action_space.contains(action)
        miss = abs(float(action[0] - 100 - self.goal[0]))
        action[:] = np.nan
        return 5000 + self.goal, -miss, True, False, {}


class Plain(gymnasium.Env):
    """Pays `reward` a step, for `length` steps or for ever."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=10, reward=1.0, size=2, delay_s=0.0, password=None):
        self.observation_space = spaces.Box(-1, 1, (size,), np.float32)
        self.length, self.reward, self.delay_s = length, reward, delay_s

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        if self.delay_s:
            time.sleep(self.delay_s)
        self.steps += 1
        return self.observe(), self.reward, self.steps == self.length, False, {}

    def observe(self):
        return self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)


class GlobalNoise(Plain):
    def observe(self):
        return np.array([random.random(), np.random.random()], np.float32)
