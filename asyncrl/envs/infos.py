"""Reading the numbers that a run logs out of an env's `info`."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from asyncrl.envs.values import as_number
from asyncrl.errors import BadData
from asyncrl.telemetry.infos import ABSENT, NOT_A_NUMBER

_MOST_NAMES, _DEEPEST = 200, 4
_names_found: set[str] = set()


def take_names() -> set[str]:
    """The dotted names in the last `info` of the first episode of each env here. A warning offers them to the user."""
    names = _names_found.copy()
    _names_found.clear()
    return names


class InfoReader:
    """Follows one env's episodes. Call `add` with each step's info only if there are `summed` keys."""

    def __init__(self, last: tuple[str, ...], summed: tuple[str, ...]) -> None:
        self._last, self.summed = last, summed
        self._sums: dict[str, float] = {}
        self._first_episode = True

    def start_episode(self) -> None:
        self._sums.clear()

    def add(self, info: Any) -> None:
        for key in self.summed:
            if (value := _find(info, key)) is not None:
                self._sums[key] = self._sums.get(key, 0.0) + _number(value)

    def finish_episode(self, last_info: Any) -> list[float]:
        """The last step's values, then the sums. Each may be ABSENT or NOT_A_NUMBER."""
        if self._first_episode and len(_names_found) < _MOST_NAMES:
            _names_found.update(islice(_names(last_info, _DEEPEST), _MOST_NAMES))
        self._first_episode = False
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


def _names(info: Any, depth: int) -> Iterator[str]:
    for key, value in info.items() if isinstance(info, dict) and depth else ():
        if isinstance(key, str):
            yield from (f"{key}.{name}" for name in _names(value, depth - 1)) if isinstance(value, dict) else [key]


def _number(value: Any) -> float:
    try:
        number = value if type(value) is float else as_number(value, "info")
    except BadData:
        return NOT_A_NUMBER
    return number if math.isfinite(number) else NOT_A_NUMBER
