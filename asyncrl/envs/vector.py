"""An env's own vector form: many envs behind one `step`."""

import contextlib
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from asyncrl.envs.layers import (
    ONE_OBJECT,
    goal_method,
    has_time_limit,
    innermost,
    layers,
    mask_reader,
    refuse_running_statistics,
)
from asyncrl.envs.values import as_flag, as_info, as_numbers, is_empty
from asyncrl.errors import BadData, ConfigError
from asyncrl.rollout.data import Array


class Vector:
    """What Gymnasium's, ALE's and EnvPool's vector envs have in common."""

    def __init__(self, env: Any, count: int) -> None:
        if (found := getattr(env, "num_envs", None)) != count:
            raise ConfigError(f"env.vector needs a vector env. Asked for {count} envs, it has num_envs={found}.")
        self.env, self.count = env, count
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.mode = AutoresetMode(getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP))
        #: Those of Gymnasium's SyncVectorEnv.
        self.parts = getattr(layers(env)[-1], "envs", None) if isinstance(env, VectorEnv) else None
        if isinstance(self.parts, list):
            if len({id(innermost(part)) for part in self.parts}) < len(self.parts):
                raise ConfigError(ONE_OBJECT)
            for part in self.parts:
                refuse_running_statistics(part)
        self.action_masks = _mask_method(env)

    @property
    def has_time_limit(self) -> bool:
        """Whether every episode is known to end."""
        inner = layers(self.env)[-1]
        if isinstance(self.parts, list):
            return all(map(has_time_limit, self.parts))
        holders = (inner, getattr(inner, "spec", None), getattr(getattr(inner, "spec", None), "config", None))
        if isinstance(inner, AsyncVectorEnv):
            holders = inner.get_attr("spec")
        return hasattr(inner, "ale") or any(getattr(holder, "max_episode_steps", None) for holder in holders)

    def reset(self, **arguments: Any) -> tuple[Any, Mapping[str, Any]]:
        result = self.env.reset(**arguments)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise BadData(f"reset() returned {reprlib.repr(result)}, expected (observations, info)")
        return result[0], self._info(result[1])

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Mapping[str, Any]]:
        """Takes `batched` actions. The rewards and the flags come back as arrays [count]."""
        result = self.env.step(actions)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise BadData(f"step() returned {reprlib.repr(result)}, expected 5 values")
        obs, rewards, terminated, truncated, info = result
        rewards = self._column(rewards, "rewards").astype(np.float64, copy=False)
        return (
            obs,
            rewards,
            self._flags(terminated, "terminated"),
            self._flags(truncated, "truncated"),
            self._info(info),
        )

    def batched(self, actions: Sequence[Any]) -> Any:
        space = self.action_space
        if space.dtype is None:
            empty: Any = create_empty_array(space, self.count)
            return concatenate(space, actions, empty)
        return np.array(actions, space.dtype)

    def ending(self, obs: Any, info: Any, i: int) -> tuple[Any, Any]:
        """The last observation and info of the episode that env `i` has just ended."""
        if self.mode is not AutoresetMode.SAME_STEP:
            if "final_obs" in info or "final_observation" in info:
                raise BadData("info has a final observation, so set metadata['autoreset_mode'] to SameStep")
            return _last_row(obs, i), info_of(info, i)
        if "final_obs" not in info:
            raise BadData("info has no final_obs, which a vector env that resets in the same step must give")
        return _last_row(info["final_obs"], i), info_of(self._info(info.get("final_info")), i)

    def close(self) -> None:
        self.env.close()

    def _column(self, values: Any, name: str) -> Array:
        array = as_numbers(values, name)
        if array.size != self.count or array.squeeze().ndim > 1:
            raise BadData(f"{name} is {reprlib.repr(values)}, expected {self.count} numbers")
        return array.reshape(self.count)

    def _flags(self, values: Any, name: str) -> Array:
        if type(values) is np.ndarray and values.dtype.kind == "b" and values.shape == (self.count,):
            return values
        if is_empty(values):
            return np.zeros(self.count, bool)
        if isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype.kind == "O"):
            values = [as_flag(value, name) for value in values]
        numbers = self._column(values, name)
        if ((flags := numbers.astype(bool)) != numbers).any():
            raise BadData(f"{name} is {reprlib.repr(values)}, expected True or False")
        return flags

    def _info(self, info: Any) -> Mapping[str, Any]:
        """A list with a dict for each env is turned into Gymnasium's dict of columns."""
        if not isinstance(info, list | tuple) or len(info) != self.count:
            return as_info(info)
        rows = [as_info(row) for row in info]
        keys = {key for row in rows for key in row}
        given = {f"_{key}": [key in row for row in rows] for key in keys}
        return given | {key: [row.get(key) for row in rows] for key in keys}


class Single(gymnasium.Env[Any, Any]):
    """A vector of one as an ordinary env, so that evaluation and checks see what training sees."""

    def __init__(self, vector: Vector) -> None:
        self.vector, self.close = vector, vector.close  # type: ignore[method-assign]
        if masks := vector.action_masks:
            self.action_masks = lambda: masks()[0]
        self.compute_reward = goal_method(vector.env, "compute_reward")
        self.metadata = getattr(vector.env, "metadata", {})
        self.observation_space, self.action_space = vector.observation_space, vector.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.vector.reset(seed=seed)
        self._obs = row_of(obs, 0)
        return self._obs, info_of(info, 0)

    def step(self, action: Any) -> Any:
        obs, rewards, terminated, truncated, info = self.vector.step(self.vector.batched([action]))
        ended = terminated[0] or truncated[0]
        self._obs, info = self.vector.ending(obs, info, 0) if ended else (row_of(obs, 0), info_of(info, 0))
        return self._obs, rewards[0], terminated[0], truncated[0], info

    def render(self) -> Any:
        if hasattr(layers(self.vector.env)[-1], "ale"):  # it shows nothing but its stacks of frames
            return self._obs[-1]
        frames = self.vector.env.render()
        return None if frames is None else frames[0]


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """A call that gives every env's mask: the vector's own `action_masks`, or those of the envs inside it."""
    if reader := mask_reader(env):
        return reader
    for layer in layers(env):
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and any(layer.call("has_wrapper_attr", "action_masks")):
            return lambda: list(layer.call("action_masks"))
    return None


def row_of(batch: Any, i: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: row_of(part, i) for key, part in batch.items()}
    if isinstance(batch, tuple) and not isinstance(batch[0], str):
        return tuple(row_of(part, i) for part in batch)
    return batch[i]


def _last_row(batch: Any, i: int) -> Any:
    """None if there is no such row, which matters only if the episode was truncated."""
    with contextlib.suppress(LookupError, TypeError):
        return row_of(batch, i)
    return None


def info_of(info: Mapping[str, Any], i: int) -> dict[str, Any]:
    """Gymnasium marks under `_key` which envs gave a `key`."""
    row = {}
    for key, values in info.items():
        with contextlib.suppress(LookupError, TypeError):
            if not str(key).startswith("_") and (f"_{key}" not in info or info[f"_{key}"][i]):
                row[key] = info_of(values, i) if isinstance(values, Mapping) else row_of(values, i)
    return row
