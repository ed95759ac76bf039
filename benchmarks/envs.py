"""Envs that only the benchmarks use."""

import asyncio
import time
from typing import Any

import gymnasium
import numpy as np

#: The mean of `_latency_s`: 5 ms x lognormal(0, 1), capped at 250 ms.
MEAN_WAIT_S = 0.00824


def _latency_s(random: np.random.Generator) -> float:
    return min(0.005 * random.lognormal(0, 1), 0.25)


class SlowCartPole(gymnasium.Wrapper):
    """A step waits as a remote simulator would: usually 5 ms, and sometimes far longer."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._random = np.random.default_rng()

    def step(self, action: Any) -> Any:
        time.sleep(_latency_s(self._random))
        return self.env.step(action)


class EvenCartPole(SlowCartPole):
    """Every step waits as long as the mean step of `SlowCartPole`."""

    def step(self, action: Any) -> Any:
        time.sleep(MEAN_WAIT_S)
        return self.env.step(action)


class CoroutineCartPole(SlowCartPole):
    async def step(self, action: Any) -> Any:
        await asyncio.sleep(_latency_s(self._random))
        return self.env.step(action)
