"""Where a replay keeps one leaf of its observations. Entries have ids that count up for ever, round a ring."""

import math
from dataclasses import dataclass

import numpy as np

from asyncrl.rollout.data import Array, ArraySpec

_SMALLEST_FRAME = 256
_DEEPEST_STACK = 64
_SPARE_FRAMES = 1.02


class Plain:
    def __init__(self, spec: ArraySpec, capacity: int) -> None:
        self._rows = np.zeros((capacity, *spec[0]), spec[1])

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

    def __init__(self, spec: ArraySpec, capacity: int, axis: int, frames: float) -> None:
        shape, self._axis = list(spec[0]), axis + 1
        depth = shape.pop(axis)
        self._frames = np.zeros((int(capacity * frames) + depth, *shape), spec[1])
        self._ids = np.zeros((capacity, depth), np.int64)
        self._count = 0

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


@dataclass(frozen=True)
class Layout:
    """With an `axis`, observations are stacks along it, and an entry brings `frames` new ones on average."""

    spec: ArraySpec
    axis: int | None = None
    frames: float = 1.0

    @property
    def entry_bytes(self) -> float:
        shape, dtype = self.spec
        whole = math.prod(shape) * np.dtype(dtype).itemsize
        return whole if self.axis is None else whole / shape[self.axis] * self.frames + 8 * shape[self.axis]

    def store(self, capacity: int) -> Plain | Stacked:
        return Plain(self.spec, capacity) if self.axis is None else Stacked(self.spec, capacity, self.axis, self.frames)


def find_layout(obs: Array, ended: Array) -> Layout:
    """Stacked, if each observation in [T + 1, B, ...] is the one before it shifted by a frame worth sharing."""
    shape = obs.shape[2:]
    for axis in (0, len(shape) - 1) if len(shape) >= 2 and not ended.all() else ():
        depth, frames = shape[axis], np.moveaxis(obs, axis + 2, 2)
        worthwhile = 2 <= depth <= _DEEPEST_STACK and math.prod(shape) // depth >= _SMALLEST_FRAME
        if worthwhile and (frames[1:, :, :-1][~ended] == frames[:-1, :, 1:][~ended]).all():
            # An episode may start with a whole new stack.
            return Layout((shape, obs.dtype.name), axis, _SPARE_FRAMES + (depth - 1) * float(ended.mean()))
    return Layout((shape, obs.dtype.name))
