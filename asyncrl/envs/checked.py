"""One env, with everything that it returns checked before it is stored."""

from __future__ import annotations

import contextlib
import inspect
import math
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from asyncrl.envs.build import OLD_API, Built
from asyncrl.envs.describe import describe_env, mask_method
from asyncrl.envs.layers import definition
from asyncrl.envs.observations import LARGEST, Observations
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import BadData, ConfigError
from asyncrl.rollout.data import Array

_SCALARS = (float, int, np.floating, np.integer)
_FLAGS = (bool, np.bool_)
_PAIRS = (tuple, list)
_INFOS = (Mapping, type(None))


class CheckedEnv:
    """The caller makes the env's calls, plain or awaited, and hands over their results."""

    def __init__(self, built: Built, index: int, first_reset: Any, spaces: Spaces | None = None) -> None:
        self.env, self.built = built.env, built
        self.index, self.indices = index, range(index, index + 1)
        self._limit = built.step_limit
        self.steps = 0
        self.total_reward = 0.0
        self.spaces: Spaces = spaces or describe_env(self.env, *self._unpack_reset(first_reset))
        self.observations = Observations(self.spaces)
        self._write, self._mask_source = self.observations.write, self.spaces.mask
        self._mask_method = mask_method(self.env)

    def accept_reset(self, result: Any, rows: list[Array], i: int) -> None:
        self.steps, self.total_reward = 0, 0.0
        obs, info = self._unpack_reset(result)
        try:
            self._write(obs, rows, i)
            if self._mask_source:
                self.observations.write_mask(self._mask(obs, info, False), rows, i)
        except BadData as error:
            self.refuse(str(error))

    def accept_step(self, result: Any, rows: list[Array], i: int) -> tuple[float, bool, bool]:
        """Store the observation in row `i`. Return the reward, terminated, and truncated-but-not-terminated."""
        self.steps += 1
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            fix = "Declare it `async def`." if inspect.isawaitable(result) else OLD_API
            self.refuse(f"step() returned {_brief(result)}, expected 5 values. {fix}")
        try:
            if type(reward) is not float:
                reward = float(reward) if isinstance(reward, _SCALARS) else _number(reward, "reward")
            if not -LARGEST <= reward <= LARGEST:
                raise BadData(f"reward is {str(reward).replace('nan', 'NaN')}")
            if terminated is not False or truncated is not False:
                terminated = _flag(terminated, "terminated")
                truncated = _flag(truncated, "truncated") and not terminated
            if self.steps == self._limit:
                truncated = not terminated
            self._write(obs, rows, i)
            if self._mask_source:
                final = terminated or truncated
                self.observations.write_mask(self._mask(obs, info, final), rows, i, final=final)
            elif info and type(info) is dict and "action_mask" in info and self.spaces.choices:
                raise BadData("info has an action_mask, but reset() gave none. Return it from reset() as well")
        except BadData as error:
            self.refuse(str(error))
        self.total_reward += reward
        self.info = info
        return reward, terminated, truncated

    def outcome(self) -> tuple[float, int, list[float]]:
        """The return, the length and the logged `info` values of the episode that has just ended."""
        return self.total_reward, self.steps, info_values(self.info, self.built.info_keys)

    def require(self, expected: Spaces) -> None:
        if self.spaces.description != expected.description and (differences := self.spaces.differences(expected)):
            raise ConfigError(f"Env {self.index} has other spaces than the policy was built for: {differences}.")

    def check_values(self, rows: list[Array], i: int) -> None:
        if problem := self.observations.first_non_finite([row[i : i + 1] for row in rows]):
            self.refuse(problem[1])

    def refuse(self, problem: str) -> NoReturn:
        raise self.bad_data(problem) from None

    def bad_data(self, problem: str) -> BadData:
        method = "step" if self.steps else "reset"
        moment = f"at step {self.steps} of its episode" if self.steps else "at reset (step 0)"
        return BadData(f"{moment}, {problem}", definition(self.env, method))

    def _unpack_reset(self, result: Any) -> tuple[Any, Any]:
        if not isinstance(result, _PAIRS) or len(result) != 2 or not isinstance(result[1], _INFOS):
            self.refuse(f"reset() returned {_brief(result)}, expected (observation, info). {OLD_API}")
        return result[0], result[1]

    def _mask(self, obs: Any, info: Any, final: bool) -> Any:
        if self._mask_source == "method":
            return self._mask_method()
        try:
            return (info if self._mask_source == "info" else obs)["action_mask"]
        except (KeyError, TypeError):
            if final:  # an env has no reason to mask the actions after its last step
                return np.ones(sum(self.spaces.choices), bool)
            raise BadData(f"{self._mask_source}['action_mask'] is missing") from None


def info_values(info: Any, keys: tuple[str, ...]) -> list[float]:
    """The numbers under `log.info_keys`. Anything else is NaN, and is left out of the means."""
    values = [math.nan] * len(keys)
    for i, key in enumerate(keys):
        with contextlib.suppress(BadData, LookupError, TypeError):
            values[i] = _number(info[key], key)
    return values


def _number(value: Any, name: str) -> float:
    if not isinstance(value, str | bytes | complex):
        with contextlib.suppress(TypeError, ValueError):
            return float(np.asarray(value).item())
    raise BadData(f"{name} is {reprlib.repr(value)}, expected one number")


def _flag(value: Any, name: str) -> bool:
    if isinstance(value, _FLAGS):
        return bool(value)
    with contextlib.suppress(BadData):
        if (number := _number(value, name)) in (0, 1):
            return bool(number)
    raise BadData(f"{name} is {reprlib.repr(value)}, expected True or False")


def _brief(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple) else reprlib.repr(result)
