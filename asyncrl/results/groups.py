"""Sorting runs into groups that differ only in their seed, and naming what sets the groups apart."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncrl.results.record import RunRecord


@dataclass(frozen=True)
class Group:
    #: The settings that differ between the groups. One that this group does not have is None.
    settings: dict[str, Any]
    runs: list[RunRecord]

    @property
    def label(self) -> str:
        present = {key: value for key, value in self.settings.items() if key in self.runs[0].settings}
        return label(present) or label(self.settings) or shown(self.runs[0].settings.get("env.id"))


def grouped(runs: Iterable[RunRecord]) -> list[Group]:
    members: dict[str, list[RunRecord]] = {}
    # A run that never began to train still has `auto` where its siblings have values. It comes last, and joins them.
    for run in sorted(runs, key=lambda run: not run.status["steps"]):
        settings = _compared(run)
        identity = _text(settings)
        if not run.status["steps"] and identity not in members:
            identity = next((known for known in members if _fits(settings, json.loads(known))), identity)
        members.setdefault(identity, []).append(run)
    rows = [_compared(group[0]) for group in members.values()]
    keys = _telling_keys(rows, {key for group in members.values() for run in group for key in run.given})
    return [
        Group({key: row.get(key) for key in keys}, group) for row, group in zip(rows, members.values(), strict=True)
    ]


def label(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in settings.items())


def shown(value: Any) -> str:
    """A setting's value for a table or a legend, where a file needs no folder and a number no more than six digits."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str):
        return "/".join(value.replace("\\", "/").split("/")[-2:]) if ".py:" in value else value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _compared(run: RunRecord) -> dict[str, Any]:
    """Neither where a run listens nor what `auto` chose for its machine makes it another experiment."""
    return {
        key: "auto" if key in run.chosen else int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in run.settings.items()
        if key != "seed" and not key.startswith("http.")
    }


def _fits(unstarted: dict[str, Any], other: dict[str, Any]) -> bool:
    return unstarted.keys() == other.keys() and all(value in ("auto", other[key]) for key, value in unstarted.items())


def _telling_keys(rows: Sequence[dict[str, Any]], given: set[str]) -> list[str]:
    """The keys that differ, less those that nobody set and that only follow the others, as an algorithm's defaults.

    Those with the most values come first, as a narrow table or a legend shows only the first few.
    """

    def distinct(keys: list[str]) -> int:
        return len({_text([(key in row, row.get(key)) for key in keys]) for row in rows})

    counts = {key: distinct([key]) for key in dict.fromkeys(key for row in rows for key in row)}
    differing = sorted((key for key, count in counts.items() if count > 1), key=lambda key: -counts[key])
    telling = [key for key in differing if key in given]
    explained = distinct(telling)
    return [key for key in differing if key in given or distinct([*telling, key]) > explained]


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
