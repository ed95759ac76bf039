"""What happens in a run, as JSON objects with `time` and `event`, and the count of its faults."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncrl.errors import Fault
from asyncrl.telemetry.status import CountedFault

Event = dict[str, Any]
_MOST_DISTINCT = 200
#: After so many repeats of a fault, only one in so many seconds is an event, and each power of ten.
_REPEATS_IN_FULL, _REPEAT_EVERY_S = 50, 10.0
_REPEATED_FIELDS = ("message", "kind", "action", "who", "node", "pid", "env", "step", "phase", "where", "reproduce")


@dataclass
class Tally:
    first: Fault
    count: int = 0
    emitted_at: float = 0.0


class Events:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self.redact = redact
        self.listeners: list[Callable[[Event], None]] = []
        self.restarts = 0
        self.episodes_cut = 0
        #: How far training has got. An event with no `steps` of its own has this as `at_step`.
        self.steps = 0
        self._tallies: dict[str, dict[tuple[str, ...], Tally]] = {"fault": {}, "warning": {}}

    def emit(self, name: str, message: str = "", /, **fields: Any) -> None:
        event = {"time": round(time.time(), 3), "event": name, **({"message": message} if message else {}), **fields}
        if name in ("started", "restored", "update"):
            self.steps = fields["steps"]
        elif "steps" not in fields:
            event["at_step"] = self.steps
        for listener in list(self.listeners):
            listener(event)

    def fault(self, fault: Fault, *, restarted: bool = False, expected: bool = False) -> None:
        """An `expected` fault is one more try of an env that is known to be down. Its repeats are only counted."""
        self.restarts += restarted
        self._count("fault", fault, expected)

    def warning(self, fault: Fault) -> None:
        self._count("warning", fault, expected=False)

    def faults(self) -> list[CountedFault]:
        return [{**tally.first.to_json(), "count": tally.count} for tally in self._tallies["fault"].values()]

    def _count(self, name: str, fault: Fault, expected: bool) -> None:
        """Only the first of its kind carries the report. Repeats say who was hit, and how many there have been."""
        self.episodes_cut += fault.episodes_cut
        fault, tallies, now = fault.scrubbed(self.redact), self._tallies[name], time.monotonic()
        key = fault.signature
        if key not in tallies and len(tallies) >= _MOST_DISTINCT:
            key = (fault.kind,)
        tally = tallies.setdefault(key, Tally(fault))
        tally.count += 1
        thinned = tally.count > (1 if expected else _REPEATS_IN_FULL) and str(tally.count).strip("0") != "1"
        if thinned and now - tally.emitted_at < _REPEAT_EVERY_S:
            return
        tally.emitted_at = now
        fields: dict[str, Any] = {**fault.to_json()}
        if tally.count > 1:
            fields = {field: fields[field] for field in _REPEATED_FIELDS}
        self.emit(name, **fields, count=tally.count)
