"""Curves of several runs on one x axis, averaged over the runs of each group."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asyncrl.results import metrics
from asyncrl.results.intervals import Estimate, estimate
from asyncrl.results.journal import journal_of

AXES = ("steps", "elapsed_s")
Array = NDArray[np.float64]
#: The x and y of one run, by metric.
Curves = dict[str, tuple[Array, Array]]


def curves_of(folder: Path, points: int, axis: str = "steps", window: metrics.Window | None = None) -> Curves:
    updates = metrics.sample(folder, points, axis, window)
    evaluations = metrics.as_columns(journal_of(folder).evaluations())
    if evaluations and updates:  # an evaluation belongs to the moment at which its policy was current
        whole = updates if window is None or axis == "steps" else metrics.sample(folder, points)
        evaluations["elapsed_s"] = np.interp(evaluations["steps"], whole["steps"], whole["elapsed_s"])
    curves = {}
    for columns in (updates, evaluations):
        for name, values in columns.items():
            if axis in columns and name not in (*AXES, "time"):
                known = np.isfinite(values)
                if name == "steps_per_s":  # 0 means that it was not measured yet
                    known &= values > 0
                if known.any():
                    curves[name] = columns[axis][known], values[known]
    return curves


def aligned(groups: Sequence[Sequence[Curves]], metric: str, points: int) -> tuple[Array, list[Estimate]]:
    """A common x, and each group's estimate along it. A run counts only between its own first and last point."""
    x = _common_x([run[metric][0] for group in groups for run in group if metric in run], points)

    def along(run: Curves) -> Array:
        return np.interp(x, *run[metric], left=np.nan, right=np.nan) if metric in run else np.full(len(x), np.nan)

    return x, [estimate(np.array([along(run) for run in group]).reshape(len(group), len(x))) for group in groups]


def _common_x(xs: list[Array], points: int) -> Array:
    """Points that were measured: some spread evenly, some where the runs have most, and each run's ends."""
    measured = np.unique(np.concatenate([np.empty(0), *xs]))
    if len(measured) <= points + 2:
        return measured
    even = np.searchsorted(measured, np.linspace(measured[0], measured[-1], points // 2))
    dense = np.linspace(0, len(measured) - 1, points // 2).astype(int)
    return np.unique(np.concatenate([measured[even], measured[dense], *(x[[0, -1]] for x in xs)]))
