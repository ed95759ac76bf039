"""An env's own vector form: many envs behind one `step`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from asyncrl.errors import BadData, ConfigError


class Vector:
    """What Gymnasium's, ALE's and EnvPool's vector envs have in common."""

    def __init__(self, env: Any, count: int) -> None:
        if (found := getattr(env, "num_envs", None)) != count:
            raise ConfigError(f"env.vector needs a vector env. Asked for {count} envs, it has num_envs={found}.")
        self.env, self.count = env, count
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.mode = AutoresetMode(getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP))

    def batched(self, actions: list[Any]) -> Any:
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
            return row_of(obs, i), info_of(info, i)
        if "final_obs" not in info:
            raise BadData("info has no final_obs, which a vector env that resets in the same step must give")
        return row_of(info["final_obs"], i), info_of(info.get("final_info", {}), i)

    def close(self) -> None:
        self.env.close()


class Single(gymnasium.Env[Any, Any]):
    """A vector of one as an ordinary env, so that evaluation and checks see what training sees."""

    def __init__(self, vector: Vector) -> None:
        self._vector, self.close = vector, vector.close  # type: ignore[method-assign]
        self.observation_space, self.action_space = vector.observation_space, vector.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self._vector.env.reset(seed=seed)
        return row_of(obs, 0), info_of(info, 0)

    def step(self, action: Any) -> Any:
        obs, rewards, terminated, truncated, info = self._vector.env.step(self._vector.batched([action]))
        ended = terminated[0] or truncated[0]
        obs, info = self._vector.ending(obs, info, 0) if ended else (row_of(obs, 0), info_of(info, 0))
        return obs, rewards[0], terminated[0], truncated[0], info

    def render(self) -> Any:
        return self._vector.env.render()[0]


def row_of(batch: Any, i: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: row_of(part, i) for key, part in batch.items()}
    if isinstance(batch, tuple) and not isinstance(batch[0], str):
        return tuple(row_of(part, i) for part in batch)
    return batch[i]


def info_of(info: Mapping[str, Any], i: int) -> dict[str, Any]:
    """Gymnasium marks under `_key` which envs gave a `key`."""
    row = {}
    for key, values in info.items():
        with contextlib.suppress(LookupError, TypeError):
            if not key.startswith("_") and (f"_{key}" not in info or info[f"_{key}"][i]):
                row[key] = row_of(values, i)
    return row
