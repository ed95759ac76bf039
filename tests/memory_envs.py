"""An env that cannot be solved without memory."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """Shows a sign, and three steps later asks for it."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, box=False):
        self.box, self.action_space = box, spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = self.np_random.choice([-1, 1]), 0
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        self.time += 1
        answer, over = action[0] if self.box else 2 * action - 1, self.time == 4
        return np.float32([0, self.time == 3]), float(over * answer * self.sign), over, False, {}
