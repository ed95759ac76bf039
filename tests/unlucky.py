"""Envs that fail at random, or for as long as a file exists, in each of the three kinds."""

import asyncio
import ctypes
import os
import random
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from tests.counting import Counting

LUCK = random.SystemRandom()


class Unlucky(gymnasium.Wrapper):
    """One step in `one_in` raises or segfaults, before it is taken. The file `tally` gets a byte for each that is.

    While the file `down` exists, the envs in `down_envs`, or else all, can neither be built nor step.
    They find that out after `refusal_s`, and by a segfault if `how` is `segfault-when-down`.
    """

    def __init__(
        self,
        env_index,
        one_in=None,
        how="raise",
        delay_s=0,
        tally=None,
        down=None,
        down_envs=None,
        game=None,
        refusal_s=0,
    ):
        super().__init__(gymnasium.make(game) if game else Counting(env_index))
        self.chance, self.how, self.delay_s = 1 / one_in if one_in else 0, how, delay_s
        self.down = down if down_envs is None or env_index in down_envs else None
        self.refusal_s = refusal_s
        self.luck = random.Random(LUCK.random())
        self.connect()
        self.tally = tally and os.open(tally, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def connect(self):
        if self.down and os.path.exists(self.down):  # noqa: PTH110
            time.sleep(self.refusal_s)
            if self.how == "segfault-when-down":
                ctypes.string_at(0)
            raise ConnectionRefusedError("the database is starting up")

    def step(self, action):
        if self.delay_s:
            time.sleep(self.delay_s)
        return self.take(action)

    def take(self, action):
        self.connect()
        if self.luck.random() < self.chance:
            if self.how == "segfault":
                ctypes.string_at(0)
            raise TimeoutError("no answer")
        obs, *rest = self.env.step(action)
        if self.tally:
            os.write(self.tally, b".")
        return np.array(obs), *rest  # a copy, because Gymnasium's vector envs keep a final observation by reference

    def close(self):
        if self.tally:
            os.close(self.tally)


class Awaited(Unlucky):
    async def step(self, action):
        await asyncio.sleep(self.delay_s)
        return self.take(action)


def vector(num_envs, env_index, **kwargs):
    return gymnasium.vector.SyncVectorEnv([lambda i=i: Unlucky(env_index + i, **kwargs) for i in range(num_envs)])


#: The start of the command for each kind.
KINDS = {
    "plain": [f"{__file__}:Unlucky"],
    "vector": [f"{__file__}:vector", "env.vector=true"],
    "coroutine": [f"{__file__}:Awaited"],
}
