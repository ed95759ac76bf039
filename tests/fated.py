"""Envs whose faults follow from their seed and their actions."""

import asyncio
import ctypes
import os
import random
import time

import gymnasium
import numpy as np


class Fated(gymnasium.Env):
    """Its `history` mixes a draw with every action: of this episode or, with `memory="life"`, of all so far.

    While the file `storm` exists, it also fails at the fifth step of an episode.
    """

    observation_space = gymnasium.spaces.Box(0, 1, (2,))
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, one_in, how="raise", memory="episode", noisy=False, password=None):
        self.one_in, self.how, self.memory, self.noisy = one_in, how, memory, noisy
        self.password = password
        self.history = self.t = self.level = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        draw = random.getrandbits(30) if self.memory == "globals" else int(self.np_random.integers(1 << 30))
        self.history = draw + self.history * (self.memory == "life")
        if self.how == "reset" and self.history % (self.one_in // 10) == 0:
            raise ArithmeticError(f"history {self.history}")
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.history = (self.history * 1_000_003 + int(action) + self.level + 1) % 2_147_483_647
        obs = self.observe()
        if (self.t == 5 and os.path.exists("storm")) or os.path.exists("hurricane"):  # noqa: PTH110
            raise ConnectionError(f"the line is down for {self.password}")
        if self.one_in and self.history % self.one_in == 0:
            if self.how == "segfault":
                ctypes.string_at(0)
            if self.how == "hang":
                time.sleep(1000)
            if self.how == "raise":
                raise ArithmeticError(f"history {self.history}")
            obs[1] = np.nan if self.how == "nan" else obs[1]
        return obs, 1.0, self.t == 10, False, {}

    def observe(self):
        return np.array([self.history % 1000 / 1000, os.urandom(1)[0] / 256 if self.noisy else 0], np.float32)


class Awaited(Fated):
    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


def vector(num_envs, **kwargs):
    return gymnasium.vector.SyncVectorEnv([lambda: Fated(**kwargs)] * num_envs)
