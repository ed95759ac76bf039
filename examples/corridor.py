"""The smallest env of one's own: walk to the far end of a corridor.

asyncrl check examples/corridor.py:Corridor
asyncrl run examples/corridor.py:Corridor env.kwargs.length=12 total_steps=30000
"""

import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length: int = 8) -> None:
        self.length = length
        self.observation_space = gymnasium.spaces.Box(0, length, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = 0, 0
        return [self.position], {}

    def step(self, action):
        self.position = max(0, self.position + (1 if action else -1))
        self.steps += 1
        arrived = self.position == self.length
        return [self.position], 1.0 if arrived else -0.01, arrived, self.steps >= 200, {}
