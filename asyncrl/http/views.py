"""What the dashboard shows, as JSON. All of it reads files, and so blocks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.live import LIVE_KEYS
from asyncrl.errors import ConfigError
from asyncrl.results.curves import AXES, Array, aligned, curves_of
from asyncrl.results.journal import journal_of
from asyncrl.results.metrics import Window
from asyncrl.storage import layout

#: The points of one curve, and those of all the curves in a chart.
_MOST_POINTS, _LEAST_POINTS, _POINTS_PER_CHART = 1024, 64, 4096


@dataclass(frozen=True)
class Span:
    """The x axis, and the part of it that is looked at."""

    axis: str = "steps"
    window: Window | None = None

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> Span:
        if (axis := query.get("axis", "steps")) not in AXES:
            raise ConfigError(f"axis should be {' or '.join(AXES)}.")
        if "from" not in query and "to" not in query:
            return cls(axis)
        try:
            low, high = float(query["from"]), float(query["to"])
        except KeyError, ValueError:
            low = high = math.nan
        if not low <= high:
            raise ConfigError("from and to should be two numbers, the lower first.")
        return cls(axis, (low, high))


def run_view(folder: Path, status: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    record, journal = layout.read_json(folder / layout.RECORD) or {}, journal_of(folder)
    return {
        "name": folder.resolve().name,
        "status": status,
        "settings": settings,
        "given": record.get("given", []),
        "live_keys": [key for key in LIVE_KEYS if key in settings],
        "provenance": record.get("provenance", []),
        "events": journal.events(),
        "faults": journal.faults(status),
    }


def charts(series: Sequence[Sequence[Path]], span: Span) -> dict[str, Any]:
    """For each metric its x, and a line for each series. One that has several runs gets its interval too."""
    share = _POINTS_PER_CHART >> (sum(map(len, series)) - 1).bit_length()  # it seldom changes, so samples stay cached
    points = min(max(share, _LEAST_POINTS), _MOST_POINTS)
    groups = [[curves_of(folder, points, span.axis, span.window) for folder in folders] for folders in series]
    result = {}
    for metric in dict.fromkeys(name for group in groups for curves in group for name in curves):
        x, estimates = aligned(groups, metric, points)
        lines = [{"mean": _listed(estimate.mean)} for estimate in estimates]
        for line, estimate, group in zip(lines, estimates, groups, strict=True):
            if len(group) > 1:
                line |= {"low": _listed(estimate.low), "high": _listed(estimate.high), "runs": estimate.runs.tolist()}
        result[metric] = {"x": x.tolist(), "lines": lines}
    return result


def _listed(values: Array) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
