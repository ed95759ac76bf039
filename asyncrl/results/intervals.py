"""Means over seeds, with 95% confidence intervals by Student's t."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LEVEL = 0.95


class Estimate(NamedTuple):
    runs: NDArray[np.int64]
    mean: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def estimate(values: NDArray[np.float64]) -> Estimate:
    """`values` is [runs, points], with NaN where a run has none. One run gives a mean, and NaN for its interval."""
    runs = np.isfinite(values).sum(0)
    factors = np.array([t_factor(count - 1) for count in range(len(values) + 1)])
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = np.nansum(values, 0) / runs
        variance = np.nansum((values - mean) ** 2, 0) / (runs - 1)
        margin = factors[runs] * np.sqrt(variance / runs)
    return Estimate(runs, mean, mean - margin, mean + margin)


@functools.cache
def t_factor(freedom: int) -> float:
    """The t within which 95% of Student's distribution lies.

    With t = sqrt(freedom) tan(angle), the density of the angle is proportional to cos(angle) ** (freedom - 1).
    """
    if freedom < 1:
        return math.nan
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(_LEVEL * mass[-1], mass, edges[1:]))
