"""Timing an env with random actions."""

from __future__ import annotations

import time
from statistics import median

import numpy as np

from asyncrl.envs.actions import ActionDecoder, random_raw_action
from asyncrl.envs.checked import CheckedEnv
from asyncrl.errors import Phase
from asyncrl.rollout.data import Array
from asyncrl.rollout.messages import StepTiming
from asyncrl.worker.host import EnvHost


class RandomPlay:
    """Steps one env at random, and keeps the times."""

    def __init__(self, host: EnvHost, env: CheckedEnv, rows: list[Array], seed: int) -> None:
        self._host, self._env, self._rows = host, env, rows
        self._decode, self._random = ActionDecoder(env.spaces), np.random.default_rng(seed)
        self.wall_s: list[float] = []
        self.cpu_s: list[float] = []

    def step(self) -> tuple[float, bool]:
        """Returns the reward, and whether the episode has ended."""
        env, rows = self._env, self._rows
        mask = rows[-1][0] if env.spaces.mask else None
        action = self._decode(random_raw_action(env.spaces, mask, self._random))[0]
        cpu, wall = time.process_time(), time.perf_counter()
        result = self._host.call(Phase.STEP, env.index, env.env.step, action)
        self.wall_s.append(time.perf_counter() - wall)
        self.cpu_s.append(time.process_time() - cpu)
        reward, terminated, truncated = env.accept_step(result, rows, 0)
        env.check_values(rows, 0)
        return reward, terminated or truncated

    def timing(self) -> StepTiming:
        return StepTiming(median(self.wall_s), median(self.cpu_s))
