"""Ranking groups of runs by the last value of a metric."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.errors import ConfigError
from asyncrl.references import suggest
from asyncrl.results import metrics
from asyncrl.results.groups import Group, grouped
from asyncrl.results.intervals import estimate
from asyncrl.results.journal import journal_of
from asyncrl.results.record import RunRecord
from asyncrl.results.status import find_runs

DEFAULT_METRIC = "return_mean"


@dataclass(frozen=True)
class Score:
    """Only the finished runs of a group count. If it has none, those that have got anywhere stand in."""

    group: Group
    counted: list[RunRecord]
    values: list[float]
    finished: bool
    mean: float | None
    low: float | None
    high: float | None

    @property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the numbers."""
        left_out = Counter(_outcome(run) for run in self.group.runs if not any(run is other for other in self.counted))
        notes = [f"{count} left out: {outcome}" for outcome, count in left_out.items()]
        if self.counted and not self.finished:
            notes.insert(0, f"unfinished: {', '.join(sorted(set(map(_outcome, self.counted))))}")
        if len({run.settings.get("seed") for run in self.counted}) < len(self.counted):
            notes.append("a seed is repeated")
        entries = [entry for run in self.counted for entry in run.provenance]
        if len({entry["code"] for entry in entries if "code" in entry}) > 1:
            notes.append("the env's or the model's code differs")
        elif len({entry["git"]["commit"] for entry in entries if entry["git"]}) > 1:
            notes.append("from several commits")
        return notes

    def to_json(self) -> dict[str, Any]:
        return {
            "settings": self.group.settings,
            "runs": len(self.counted),
            "mean": self.mean,
            "low": self.low,
            "high": self.high,
            "values": self.values,
            "steps": [run.status["steps"] for run in self.counted],
            "dirs": [str(run.folder) for run in self.counted],
            "finished": self.finished,
            "notes": self.notes,
        }


def compare(folders: Iterable[Path], metric: str, *, minimize: bool = False, plot: Path | None = None) -> list[Score]:
    """Of the runs at and under `folders`."""
    runs: dict[Path, Path] = {}
    for folder in folders:
        if not (found := find_runs(folder)):
            raise ConfigError(f"{folder} holds no run.")
        runs |= {path.resolve(): path for path in found}
    records = [RunRecord.read(path) for path in runs.values()]
    scores = ranked(grouped(records), metric, minimize=minimize)
    require_metric(scores, metric)
    if plot is not None:
        from asyncrl.results.plot import save

        save(scores, metric, plot)
    return scores


def ranked(groups: Iterable[Group], metric: str, *, minimize: bool = False) -> list[Score]:
    """Best first, and groups with a finished run before the others."""
    sign = 1 if minimize else -1
    scores = [_score(group, metric) for group in groups]
    return sorted(scores, key=lambda score: (not score.finished, math.inf if score.mean is None else sign * score.mean))


def require_metric(scores: list[Score], metric: str) -> None:
    if metric == DEFAULT_METRIC or any(score.counted for score in scores):
        return
    if names := sorted({name for score in scores for run in score.group.runs for name in last_values(run)}):
        raise ConfigError(f"No run has the metric {metric}.{suggest(metric, names)} They have: {', '.join(names)}.")


def last_values(run: RunRecord) -> dict[str, float]:
    """The latest of each metric. The status adds totals, such as `restarts` and the mean `steps_per_s`."""
    rows = [*metrics.last_rows(run.folder), *journal_of(run.folder).evaluations()[-1:], run.status]
    latest = {name: value for row in rows for name, value in row.items() if name not in ("time", "pid")}
    return {name: value for name, value in latest.items() if metrics.is_number(value)}


def _score(group: Group, metric: str) -> Score:
    scored = [(run, value) for run in group.runs if (value := last_values(run).get(metric)) is not None]
    finished = [(run, value) for run, value in scored if run.status["state"] == "finished"]
    counted, values = [run for run, _ in finished or scored], [value for _, value in finished or scored]
    result = estimate(np.array(values, float).reshape(-1, 1))
    mean, low, high = (float(x[0]) if np.isfinite(x[0]) else None for x in (result.mean, result.low, result.high))
    return Score(group, counted, values, bool(finished), mean, low, high)


def _outcome(run: RunRecord) -> str:
    if run.status.get("reason") == "pruned":
        return "pruned"
    return "no value" if run.status["state"] == "finished" else str(run.status["state"])
