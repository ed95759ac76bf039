"""Sampling in proportion to priorities."""

import numpy as np

from asyncrl.rollout.data import Array

_BRANCHES = 16


class SumTree:
    """Each level holds the sums of the one below. Every operation takes a whole array of places at once."""

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []
        while not self._levels or size > 1:
            size = -(-size // _BRANCHES)
            self._levels.append(np.zeros((size, _BRANCHES)))

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def get(self, places: Array) -> Array:
        return self._levels[0].take(places)

    def set(self, places: Array, priorities: Array | float) -> None:
        for level in self._levels:
            level.put(places, priorities)
            places = places // _BRANCHES
            priorities = level[places].sum(1)  # summed afresh, so that rounding errors never build up

    def scale(self, factor: float) -> None:
        for level in self._levels:
            level *= factor

    def find(self, fractions: Array) -> Array:
        """The places at those fractions, in [0, 1), of the cumulative priority. Never one of priority 0."""
        places, rows = np.zeros(len(fractions), np.int64), np.arange(len(fractions))
        left = fractions * self.total
        for level in reversed(self._levels):
            children = level[places]
            sums = children.cumsum(1)
            left = left.clip(0, np.nextafter(sums[:, -1], 0))
            branch = (sums > left[:, None]).argmax(1)
            left = left - (sums[rows, branch] - children[rows, branch])
            places = places * _BRANCHES + branch
        return places
