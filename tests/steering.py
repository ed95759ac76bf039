"""Envs whose logged values, held-out returns and hidden fields are known."""

import asyncio
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Costs(gymnasium.Env):
    """Episodes last 4 steps, and step t costs t. Every other one succeeds, and only then says so.

    With `raise_at`, that step of each env's life raises.
    """

    observation_space, action_space = spaces.Box(0, 4, (1,)), spaces.Discrete(2)

    def __init__(self, raise_at=None):
        self.raise_at, self.age, self.episodes = raise_at, 0, 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, "float32"), {"cost": {"holding": 1000}}

    def step(self, action):
        self.t, self.age = self.t + 1, self.age + 1
        if self.age == self.raise_at:
            raise RuntimeError("cut")
        info = {"cost": {"holding": self.t}, "a.b": np.float32(0.5), "note": "text"}
        if self.t == 2:
            info["cost"]["fine"] = 7
        self.episodes += self.t == 4
        if self.t == 4 and self.episodes % 2:
            info["is_success"] = True
        return np.full(1, self.t, "float32"), 1.0, self.t == 4, False, info


class AwaitedCosts(Costs):
    async def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)

    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


def vector_of_costs(num_envs, mode="NextStep", **kwargs):
    return gymnasium.vector.SyncVectorEnv([lambda: Costs(**kwargs)] * num_envs, autoreset_mode=mode)


class Lottery(gymnasium.Env):
    """One step pays `prize` plus a draw below 1 that only the seed decides. Each env leaves a file while it lives.

    `company` makes a step wait until that many envs have begun one. Draws below `fatal` always raise, and with
    `flaky` each draw ends the process the first time that it comes up.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, env_index, prize=0, company=0, fatal=0, flaky=False, size=1, most_index=99, password=None):
        if env_index > most_index:
            raise ConnectionError(f"no licence for {password}")
        self.observation_space = spaces.Box(0, 1, (size,))
        self.index, self.prize, self.company, self.fatal, self.flaky = env_index, prize, company, fatal, flaky
        Path(f"built-{env_index}-for-{prize}").touch()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.low, {}

    def step(self, action):
        draw = self.np_random.random()
        if self.company:
            Path(f"stepping-{self.index}").touch()
            while len(list(Path().glob("stepping-*"))) < self.company:
                time.sleep(0.01)
        if draw < self.fatal:
            raise RuntimeError("a fatal draw")
        if self.flaky and draw > 0.8 and not (seen := Path(f"seen-{draw}")).exists():
            seen.touch()
            os._exit(3)
        info = {"is_success": draw > 0.5, "paid": {"prize": self.prize}}
        return self.observation_space.low, self.prize + draw, True, False, info


def late_lottery(env_index, **kwargs):
    while not Path("go").exists():
        time.sleep(0.01)
    return Lottery(env_index, **kwargs)


class Guess(gymnasium.Env):
    """One step pays `unit` for naming the cue, which is shown as `offset` or one more. The forbidden action raises.

    The episode also pays `unit` times a bonus that is shown only under `hidden`, and only if `privileged`.
    """

    action_space = spaces.Discrete(3)

    def __init__(self, offset=0.0, unit=1.0, privileged=True):
        hidden = {"hidden": spaces.Dict(bonus=spaces.Box(0, 4, (1,)))} if privileged else {}
        self.observation_space = spaces.Dict(cue=spaces.Box(-np.inf, np.inf, (1,)), **hidden)
        self.offset, self.unit, self.privileged = offset, unit, privileged

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.bonus = self.np_random.integers(2), 4 * self.np_random.integers(2)
        hidden = {"hidden": {"bonus": np.float32([self.bonus])}} if self.privileged else {}
        self.obs = {"cue": np.float32([self.offset + self.cue]), **hidden}
        return self.obs, {"action_mask": [1, 1, 0]}

    def step(self, action):
        assert action != 2
        right = action == self.cue
        return self.obs, self.unit * (right + self.bonus), True, False, {"is_success": right}
