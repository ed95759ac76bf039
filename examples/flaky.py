"""A walk along a ledge, in a simulator that breaks down every 400 steps. Each env has its own way of doing so."""

import ctypes
import os
import time

import gymnasium
import numpy as np

BREAKDOWNS = ("raise", "nan", "exit", "segfault", "hang")
BACK, FORWARD, JUMP = range(3)


class Ledge(gymnasium.Env):
    """Reaching the end earns 1, each step costs 0.02, and a jump ends the walk. The best return is 0.9."""

    observation_space = gymnasium.spaces.Discrete(6)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, env_index=0):
        self.breakdown, self.age = BREAKDOWNS[env_index % len(BREAKDOWNS)], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.position, {}

    def action_masks(self):
        return np.array([self.position > 0, True, False])

    def step(self, action):
        self.age += 1
        self.position = max(0, self.position + (1 if action == FORWARD else -1))
        arrived = self.position == 5
        reward = self.break_down() if self.age == 400 else arrived - 0.02
        return self.position, reward, arrived or action == JUMP, False, {}

    def break_down(self):
        if self.breakdown == "raise":
            raise ConnectionError("the simulator hung up")
        if self.breakdown == "exit":
            os._exit(1)
        if self.breakdown == "segfault":
            ctypes.string_at(0)
        if self.breakdown == "hang":
            time.sleep(3600)
        return float("nan")
