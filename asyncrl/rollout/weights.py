"""Versioned weights in shared memory, with no lock: a reader or the writer may die at any instruction."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from asyncrl.rollout.data import Allocate, Array, ArraySpec


class WeightBoard:
    """A ring of the last few versions. Versions start at 1 and never repeat, whichever learner publishes them."""

    def __init__(self, specs: dict[str, ArraySpec], depth: int, new: Allocate) -> None:
        self._latest = new((1,), "int64")
        self._stamps = new((depth,), "int64")
        self._copies = [{name: new(*spec) for name, spec in specs.items()} for _ in range(depth)]

    @property
    def latest(self) -> int:
        return int(self._latest[0])

    def publish(self, weights: Mapping[str, Array], version: int | None = None) -> int:
        """A `version` is given only where this board relays another."""
        version = version or self.latest + 1
        place = version % len(self._copies)
        self._stamps[place] = 0
        for name, array in self._copies[place].items():
            array[...] = weights[name]
        self._stamps[place] = version
        self._latest[0] = version
        return version

    def read(self, copy: Callable[[Mapping[str, Array]], None], version: int | None = None) -> int:
        """Have `copy` take that version, or else the latest, and return which it was."""
        while True:
            version = version or self.latest
            place = version % len(self._copies)
            if self._stamps[place] == version:
                copy(self._copies[place])
                if self._stamps[place] == version:  # else it was overwritten under the reader
                    return version
            version = None
