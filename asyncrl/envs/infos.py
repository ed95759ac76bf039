"""Reading the numbers that a run logs out of an env's `info`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from asyncrl.envs.values import as_number
from asyncrl.errors import BadData
from asyncrl.telemetry.infos import ABSENT, NOT_A_NUMBER


class InfoReader:
    """Follows one env's episodes. Call `add` with each step's info only if there are `summed` keys."""

    def __init__(self, last: tuple[str, ...], summed: tuple[str, ...]) -> None:
        self._last, self.summed = last, summed
        self._sums: dict[str, float] = {}

    def start_episode(self) -> None:
        self._sums.clear()

    def add(self, info: Any) -> None:
        for key in self.summed:
            if (value := _find(info, key)) is not None:
                self._sums[key] = self._sums.get(key, 0.0) + _number(value)

    def finish_episode(self, last_info: Any) -> list[float]:
        """The last step's values, then the sums. Each may be ABSENT or NOT_A_NUMBER."""
        values = [ABSENT if (value := _find(last_info, key)) is None else _number(value) for key in self._last]
        if self.summed:
            values += [self._sums.pop(key, ABSENT) for key in self.summed]
        return values


def _find(info: Any, key: str) -> Any:
    """Dots reach into nested dicts, and may also be part of a name."""
    if type(info) is not dict and not isinstance(info, Mapping):
        return None
    if key in info:
        return info[key]
    dot = -1
    while (dot := key.find(".", dot + 1)) >= 0:
        if key[:dot] in info and (value := _find(info[key[:dot]], key[dot + 1 :])) is not None:
            return value
    return None


def _number(value: Any) -> float:
    try:
        number = value if type(value) is float else as_number(value, "info")
    except BadData:
        return NOT_A_NUMBER
    return number if math.isfinite(number) else NOT_A_NUMBER
