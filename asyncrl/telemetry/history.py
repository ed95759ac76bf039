"""The whole run's curves, in bounded memory."""

import json
from pathlib import Path
from typing import Any

FIELDS = ("steps", "elapsed_s", "return_mean", "steps_per_s")
_MOST_POINTS = 1000


class History:
    """Keeps every n-th update, and doubles n whenever there are too many. The latest is always there."""

    def __init__(self) -> None:
        self._points: list[list[Any]] = []
        self._latest: list[Any] | None = None
        self._stride, self._seen = 1, 0

    @classmethod
    def read(cls, path: Path) -> History:
        history, line = cls(), b""
        if path.is_file():
            with path.open("rb") as file:
                for line in file:
                    if history._is_due():  # the other lines are not even parsed
                        history._keep(json.loads(line))
            if line:
                history._latest = _point(json.loads(line))
        return history

    def add(self, row: dict[str, Any]) -> None:
        self._latest = _point(row)
        if self._is_due():
            self._keep(row)

    def columns(self) -> dict[str, list[Any]]:
        points = self._points if self._latest in (None, *self._points[-1:]) else [*self._points, self._latest]
        return {name: [point[i] for point in points if point] for i, name in enumerate(FIELDS)}

    def _is_due(self) -> bool:
        self._seen += 1
        return (self._seen - 1) % self._stride == 0

    def _keep(self, row: dict[str, Any]) -> None:
        self._points.append(_point(row))
        if len(self._points) > _MOST_POINTS:
            self._points, self._stride = self._points[::2], 2 * self._stride


def _point(row: dict[str, Any]) -> list[Any]:
    return [row[name] for name in FIELDS]
