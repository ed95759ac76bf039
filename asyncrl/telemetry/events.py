"""What happens in a run, as JSON objects with `time` and `event`, and the count of its faults."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncrl.errors import Fault

Event = dict[str, Any]
_MOST_DISTINCT = 200


@dataclass
class Tally:
    first: Fault
    count: int = 0


class Events:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self.redact = redact
        self.listeners: list[Callable[[Event], None]] = []
        self.restarts = 0
        self._tallies: dict[str, dict[tuple[str, ...], Tally]] = {"fault": {}, "warning": {}}

    def emit(self, name: str, message: str = "", /, **fields: Any) -> None:
        event = {"time": round(time.time(), 3), "event": name, **({"message": message} if message else {}), **fields}
        for listener in list(self.listeners):
            listener(event)

    def fault(self, fault: Fault, *, restarted: bool = False) -> None:
        self.restarts += restarted
        self._count("fault", fault)

    def warning(self, fault: Fault) -> None:
        self._count("warning", fault)

    def faults(self) -> list[dict[str, Any]]:
        return [{**tally.first.to_json(), "count": tally.count} for tally in self._tallies["fault"].values()]

    def _count(self, name: str, fault: Fault) -> None:
        """Only the first of its kind carries the report. Repeats say who was hit, and how many there have been."""
        fault, tallies = fault.scrubbed(self.redact), self._tallies[name]
        key = fault.signature if fault.signature in tallies or len(tallies) < _MOST_DISTINCT else (fault.kind,)
        tally = tallies.setdefault(key, Tally(fault))
        tally.count += 1
        fields = fault.to_json()
        if tally.count > 1:
            fields = {
                key: fields[key] for key in ("message", "kind", "action", "who", "node", "pid", "env", "phase", "where")
            }
        self.emit(name, **fields, count=tally.count)
