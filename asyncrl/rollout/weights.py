"""Versioned weights in shared memory, with no lock: a reader or the writer may die at any instruction."""

import threading
from collections.abc import Callable, Mapping

from asyncrl.rollout.data import Allocate, Array, ArraySpec


def _fence() -> None:
    """Keep memory accesses on either side in order, as other processes see them. x86 does so anyway; ARM does not.

    Python has no such call, but no processor moves an access across both the release of a lock and its next taking.
    """
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()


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
        _fence()
        for name, array in self._copies[place].items():
            array[...] = weights[name]
        _fence()
        self._stamps[place] = version
        self._latest[0] = version
        return version

    def read(self, copy: Callable[[Mapping[str, Array]], object], version: int | None = None) -> int:
        """Have `copy` take that version, or else the latest, and return which it was."""
        while True:
            version = version or self.latest
            place = version % len(self._copies)
            if self._stamps[place] == version:
                _fence()
                copy(self._copies[place])
                _fence()
                if self._stamps[place] == version:  # else it was overwritten under the reader
                    return version
            version = None
