"""Small envs with known answers."""

import asyncio
import atexit
import fcntl
import random
import sys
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

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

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
        return self.observe(), self.reward, self.steps == self.length, False, {"step": self.steps, "note": "text"}

    def observe(self):
        return self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)


class GlobalNoise(Plain):
    def observe(self):
        return np.array([random.random(), np.random.random()], np.float32)


class Licensed(Plain):
    """Only so many can exist on the machine, and with `alone` only one in a process."""

    made_here = 0

    def __init__(self, licences, alone=False):
        super().__init__(delay_s=0.002)
        Licensed.made_here += 1
        assert not alone or Licensed.made_here == 1
        for number in range(licences):
            self.licence = open(f"licence-{number}", "w")  # noqa: PTH123, SIM115
            try:
                return fcntl.flock(self.licence, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.licence.close()
        raise RuntimeError("no licence is free")


class Particular(Plain):
    """Must load before torch, runs an event loop in each step, and never flushes its diary."""

    def __init__(self, env_index):
        assert "torch" not in sys.modules
        super().__init__()
        self.diary = open(f"diary-{env_index}", "w")  # noqa: PTH123, SIM115
        atexit.register(self.diary.close)

    def step(self, action):
        self.diary.write(".")
        return asyncio.run(asyncio.sleep(0, super().step(action)))


class Drawing(Plain):
    """Notes its first draw from each source of randomness."""

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        if seed is not None:
            with open("draws", "a") as file:  # noqa: PTH123
                file.write(f"{random.random()} {np.random.random()} {self.np_random.random()}\n")
        return first


class MaskedRecall(gymnasium.Env):
    """Shows one of two cues, then nothing, and pays for naming the cue at the third step. Forbidden actions raise."""

    action_space = spaces.Discrete(4)

    def __init__(self, source="info"):
        self.source = source
        fields = {"action_mask": spaces.MultiBinary(4)} if source == "observation" else {}
        self.observation_space = spaces.Dict(shown=spaces.Discrete(3), **fields)
        if source == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return self.observe(self.cue)

    def step(self, action):
        assert self.mask[action], "a forbidden action"
        self.steps += 1
        obs, info = self.observe(2)
        return obs, float(self.steps == 3 and action % 2 == self.cue), self.steps == 3, False, info

    def observe(self, shown):
        """The policy is not shown which pair is allowed, so only the mask can keep it right."""
        self.mask = np.roll([1, 1, 0, 0], 2 * self.np_random.integers(2)).astype(np.int8)
        extra = {"action_mask": self.mask}
        return {
            "shown": shown,
            **(extra if self.source == "observation" else {}),
        }, extra if self.source == "info" else {}


class Mixed(gymnasium.Env):
    """One point for the side of the picture that is lit, and one for the direction that the text orders."""

    observation_space = spaces.Dict(
        seen=spaces.Tuple([spaces.Box(0, 255, (36, 40, 3), np.uint8)]),
        order=spaces.Text(20, charset="abcdefghijklmnopqrstuvwxyz "),
    )
    action_space = spaces.Dict(side=spaces.MultiBinary(1), push=spaces.Box(-5, 5, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.up = self.np_random.integers(2, size=2)
        picture = np.zeros((36, 40, 3), np.uint8)
        picture[:, 20 * self.side : 20 * self.side + 16] = 255
        self.obs = {"seen": (picture,), "order": "go up" if self.up else "go down"}
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.obs, int(action["side"][0] == self.side) + int((action["push"][0] > 0) == self.up), True, False, {}
