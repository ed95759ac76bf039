"""What `events.jsonl` says about a run, over all its invocations: events, evaluations and counted faults."""

import contextlib
import functools
import json
import re
import threading
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncrl.config.changes import flatten
from asyncrl.results.metrics import Row, is_number, parse
from asyncrl.storage import layout
from asyncrl.telemetry.events import Event

_MOST_EVENTS, _MOST_CHECKPOINTS, _MOST_KINDS = 500, 20, 400
_START_BYTES = 64


@dataclass
class _Repeated:
    """The events of one fault are thinned, and their `count` starts again with each invocation."""

    first: Event
    earlier: int = 0
    count: int = 0
    last_time: float = 0.0
    who: dict[str, None] = field(default_factory=dict)


class Journal:
    """Each look reads only what the file has gained. Any thread may look."""

    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / layout.EVENTS, threading.Lock()
        self._start_over(b"")

    def _start_over(self, start: bytes) -> None:
        self._start, self._offset = start, 0
        self._events: deque[bytes] = deque(maxlen=_MOST_EVENTS)  # as lines, which take far less memory
        self._checkpoints: deque[bytes] = deque(maxlen=_MOST_CHECKPOINTS)  # or they would crowd out the rest
        self._evaluations: list[Row] = []
        self._repeated: dict[tuple[Any, ...], _Repeated] = {}

    def events(self) -> list[Event]:
        """The latest, oldest first."""
        with self._lock:
            self._catch_up()
            return sorted(map(json.loads, [*self._events, *self._checkpoints]), key=lambda event: event["time"])

    def evaluations(self) -> list[Row]:
        with self._lock:
            self._catch_up()
            return list(self._evaluations)

    def faults(self, status: dict[str, Any]) -> list[dict[str, Any]]:
        """Each distinct fault or warning, with how often it happened and to whom. `status` has the latest counts."""
        latest = {_kind_of({**fault, "event": "fault"}): fault["count"] for fault in status.get("faults", ())}
        with self._lock:
            self._catch_up()
            return [
                {
                    **seen.first,
                    "count": seen.earlier + max(seen.count, latest.get(kind, 0)),
                    "who": list(seen.who),
                    "last_time": seen.last_time,
                }
                for kind, seen in self._repeated.items()
            ]

    def _catch_up(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            if (start := file.read(_START_BYTES)) != self._start:  # another run has taken the directory
                self._start_over(start)
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                if (event := parse(line)) and "event" in event and "time" in event:
                    (self._checkpoints if event["event"] == "checkpoint" else self._events).append(line)
                    self._note(event)

    def _note(self, event: Event) -> None:
        name = event["event"]
        if name == "evaluation":
            self._evaluations.append(evaluation_row(event))
        elif name in ("started", "restored"):  # training goes on from a checkpoint, and later policies are gone
            self._evaluations = [row for row in self._evaluations if row["steps"] <= event["steps"]]
        elif name in ("fault", "warning") and (len(self._repeated) < _MOST_KINDS or _kind_of(event) in self._repeated):
            seen = self._repeated.setdefault(_kind_of(event), _Repeated(event))
            if event["count"] <= seen.count:
                seen.earlier += seen.count
            seen.count, seen.last_time = event["count"], event["time"]
            seen.who[f"{event['who']} on {event['node']}" if event.get("node") else event["who"]] = None


@functools.lru_cache(256)
def journal_of(folder: Path) -> Journal:
    return Journal(folder)


def evaluation_row(event: Event) -> Row:
    """An evaluation's numbers as metrics, such as `eval/return_mean`."""
    numbers = {name: value for name, value in flatten(event).items() if is_number(value)}
    about_it = ("time", "steps", "at_step", "skipped")
    return {"steps": event["steps"]} | {f"eval/{name}": x for name, x in numbers.items() if name not in about_it}


def _kind_of(event: Event) -> tuple[Any, ...]:
    """As `Fault.signature`, from the fields that a repeat keeps."""
    gist = re.sub(r"0x[0-9a-f]+|\d+", "#", event["message"].partition(event["action"])[2])
    return event["event"], event["action"], event["who"].rstrip("0123456789"), event.get("where"), gist
