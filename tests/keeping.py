"""Envs and an algorithm that put what was trained, or a secret, at risk."""

import contextlib
import enum
import sys
import time
from pathlib import Path

import gymnasium
import torch
from gymnasium import spaces

from asyncrl.algorithms.ppo import PPO


class Lever(gymnasium.Env):
    """Episodes last one step, and pay the action."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, delay_s=0.0, eval_delay_s=0.0, env_index=0):
        self.delay_s = eval_delay_s if env_index >= 2 else delay_s

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        time.sleep(self.delay_s)
        return 0, float(action), True, False, {}


class Hoarder(Lever):
    """Once the run has a checkpoint, it fills the disk at every step."""

    def step(self, action):
        time.sleep(0.003)
        if list(Path("disk/run/checkpoints").glob("step-*")):
            with contextlib.suppress(OSError), Path("disk/junk").open("ab", buffering=0) as junk:
                while junk.write(bytes(4096)):
                    pass
        return super().step(action)


class Indiscreet(Lever):
    """It prints its secrets slowly, and quotes them in its first error."""

    def __init__(self, dsn, url, api_key):
        super().__init__()
        assert (url, api_key) == ("postgres://me:literal%21pw@db/prices", "key-12345")
        if not Path("failed").exists():
            Path("failed").touch()
            password = dsn.rpartition("=")[2]
            print(f"connecting with {password[:4]}", end="", flush=True)
            time.sleep(1.2)
            print(password[4:], url, file=sys.stdout, flush=True)
            raise ConnectionError(f"refused: {password!r}, literal!pw, {api_key}")


class Mood(enum.Enum):
    CALM = "calm"
    WILD = "wild"


class Collapsing(PPO):
    """After `collapse_at` steps, its policy is sure of the worse action."""

    class Settings(PPO.Settings):
        mood: Mood = Mood.CALM
        collapse_at: int = 640

    def update(self, rollout, steps):
        metrics = super().update(rollout, steps)
        if self.settings.mood is Mood.WILD and steps >= self.settings.collapse_at:
            with torch.no_grad():
                bias = next(value for value in self.model.parameters() if value.shape == (2,))
                bias.copy_(torch.tensor([100.0, -100.0]))
        return metrics
