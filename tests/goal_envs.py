"""Envs with goals."""

import asyncio
import ctypes
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

LENGTH = 7


class Trail(gymnasium.Env):
    """An achieved goal is the episode's number and the step's, so any transition shows where it came from.

    Episodes end either way. The reward depends on both goals and on the step's `info`, whose array is reused.
    """

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        {key: spaces.Box(-1, 2**20, (2,), np.float32) for key in ("observation", "achieved_goal", "desired_goal")}
    )

    def __init__(self, faults=0.0, misdeed=None, at=1):
        self.faults, self.misdeed, self.at = faults, misdeed, at
        self.info = {"toll": np.zeros(1)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.array([self.np_random.integers(2**20), 0], np.float32)
        return self.observe(), {}

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": np.float32([-1, -1])}

    def step(self, action):
        if self.np_random.random() < self.faults:
            raise ConnectionError("the simulator has gone")
        self.place = self.place + np.float32([0, 1])
        self.info["toll"][0] = self.place[1] / 64 + action / 2
        obs, over, terminates = self.observe(), self.place[1] == LENGTH, self.place[0] % 2 == 0
        return obs, paid(self.place, obs["desired_goal"], self.info), over and terminates, over, self.info

    def compute_reward(self, achieved, desired, info):
        if self.misdeed and achieved[1] == 1 and desired[1] >= self.at and not Path("cured").exists():
            return {"raise": lambda: info["speed"], "nan": lambda: np.nan, "hang": hang, "crash": crash}[self.misdeed]()
        return paid(achieved, desired, info)

    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())


def paid(achieved, desired, info):
    return float(desired[1] - achieved[1] + info["toll"][0])


def hang():
    time.sleep(1000)


def crash():
    ctypes.string_at(0)


class Batched(Trail):
    """As written for Stable-Baselines3."""

    def compute_reward(self, achieved, desired, infos):
        return desired[:, 1] - achieved[:, 1] + np.array([info["toll"][0] for info in infos])

    def compute_terminated(self, achieved, desired, infos):
        return (achieved == desired).all(axis=1)


class Awaited(Trail):
    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)

    async def compute_reward(self, *args):
        await asyncio.sleep(0)
        return super().compute_reward(*args)


def vector(num_envs, mode=AutoresetMode.NEXT_STEP, **kwargs):
    return SyncVectorEnv([lambda: Trail(**kwargs)] * num_envs, autoreset_mode=mode)


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class Bits(gymnasium.Env):
    """Flip one bit a step until all are set (Andrychowicz et al., 2017). Only that pays, and the goal never varies."""

    def __init__(self, bits=12):
        bits_space = spaces.Box(0, 1, (bits,), np.float32)
        self.observation_space = spaces.Dict({"achieved_goal": bits_space, "desired_goal": bits_space})
        self.action_space, self.goal = spaces.Discrete(bits), np.ones(bits, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.steps = self.np_random.permutation(np.float32(np.arange(len(self.goal)) % 2)), 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] = 1 - self.bits[action]
        self.steps += 1
        obs, done = {"achieved_goal": self.bits, "desired_goal": self.goal}, (self.bits == self.goal).all()
        return obs, float(done), done, self.steps == len(self.goal), {"is_success": done}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1).astype(np.float32)

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)
