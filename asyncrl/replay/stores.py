"""Where a replay keeps one leaf of its observations. Entries have ids that count up for ever, round a ring."""

from __future__ import annotations

import math

import numpy as np

from asyncrl.rollout.data import Array, ArraySpec

_SMALLEST_FRAME = 256
#: Room for the extra frames that start episodes.
_SPARE_FRAMES = 1.02


class Plain:
    def __init__(self, spec: ArraySpec, capacity: int) -> None:
        self._rows = np.zeros((capacity, *spec[0]), spec[1])
        self.nbytes = self._rows.nbytes

    def write(self, places: Array, values: Array, previous: Array) -> None:
        self._rows[places] = values

    def read(self, places: Array) -> Array:
        return self._rows.take(places, 0)

    def intact(self, places: Array) -> Array | bool:
        return True


class Stacked:
    """For observations that are the last few frames. Each frame is kept once, and an entry holds frame ids.

    Frames are shared only where they are equal, so this is lossless whatever the observations turn out to be.
    """

    def __init__(self, spec: ArraySpec, capacity: int, axis: int) -> None:
        shape, self._axis = list(spec[0]), axis + 1
        depth = shape.pop(axis)
        self._frames = np.zeros((int(capacity * _SPARE_FRAMES) + depth, *shape), spec[1])
        self._ids = np.zeros((capacity, depth), np.int64)
        self._count = 0
        self.nbytes = self._frames.nbytes + self._ids.nbytes

    def write(self, places: Array, values: Array, previous: Array) -> None:
        """`previous` is the place of the entry that each follows, or -1."""
        ring = len(self._frames)
        for place, stack, before in zip(places, np.moveaxis(values, self._axis, 1), previous, strict=True):
            ids = self._ids[before, 1:].tolist() if before >= 0 else []
            if not ids or ids[0] < self._count - ring // 2 or (self._frames[np.mod(ids, ring)] != stack[:-1]).any():
                ids = []
            for k in range(len(ids), len(stack)):
                if not (k and ids[-1] == self._count - 1 and (stack[k] == stack[k - 1]).all()):
                    self._frames[self._count % ring] = stack[k]
                    self._count += 1
                ids.append(self._count - 1)
            self._ids[place] = ids

    def read(self, places: Array) -> Array:
        return np.moveaxis(self._frames[self._ids[places] % len(self._frames)], 1, self._axis)

    def intact(self, places: Array) -> Array | bool:
        """False for the oldest entries, once newer frames have taken the room of theirs."""
        oldest: Array = self._ids[places, 0]
        return oldest >= self._count - len(self._frames)


def stack_axes(shape: tuple[int, ...]) -> list[int]:
    """The axes along which frames worth sharing could be stacked."""
    ends = (0, len(shape) - 1) if len(shape) >= 2 else ()
    return [axis for axis in ends if 2 <= shape[axis] <= 16 and math.prod(shape) // shape[axis] >= _SMALLEST_FRAME]


def find_stack_axis(obs: Array, ended: Array) -> int | None:
    """The axis along which each observation in [T + 1, B, ...] is the one before it, shifted by a frame."""
    for axis in stack_axes(obs.shape[2:]):
        frames = np.moveaxis(obs, axis + 2, 2)
        if not ended.all() and (frames[1:, :, :-1][~ended] == frames[:-1, :, 1:][~ended]).all():
            return axis
    return None
