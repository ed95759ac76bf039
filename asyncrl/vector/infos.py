"""The infos of several envs as one, in Gymnasium's form: an array for each key, and a mask under `_key`."""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from asyncrl.rollout.data import Array
from asyncrl.vector.messages import Info

_NUMBERS = {int, float, bool, np.float64, np.float32, np.int64, np.int32}


class InfoBatch(VectorEnv[Any, Any, Any]):
    """Gymnasium's own way of adding an info, for a batch of any size."""

    def __init__(self, count: int) -> None:
        self.num_envs = count

    def merge(self, infos: dict[int, Info], finals: dict[int, tuple[Any, Info]]) -> Info:
        """Both go by position. A key whose values are numbers of one type is done in one go, which is far quicker."""
        merged: Info = {}
        for position in sorted(finals):
            obs, info = finals[position]
            self._add_info(merged, {"final_obs": obs, "final_info": info}, position)
        ordered = sorted(infos.items())
        for key in dict.fromkeys(chain.from_iterable(infos.values())):
            values = {position: info[key] for position, info in ordered if key in info}
            kinds = set(map(type, values.values()))
            if len(kinds) > 1 or not kinds <= _NUMBERS or key in merged or key == "final_obs":
                for position, value in values.items():
                    self._add_info(merged, {key: value}, position)
                continue
            column: Array = np.array(list(values.values()), kinds.pop())
            mask = np.zeros(self.num_envs, bool)
            if len(values) == self.num_envs:
                mask.fill(True)
                merged[key] = column
            else:
                mask[list(values)] = True
                merged[key] = np.zeros(self.num_envs, column.dtype)
                merged[key][mask] = column
            merged[f"_{key}"] = mask
        return merged
