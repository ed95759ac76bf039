"""The layout of a run's shared memory. Each process derives the same one from the same plan."""

from __future__ import annotations

import math
from dataclasses import dataclass
from mmap import mmap

import numpy as np

from asyncrl.rollout.data import Allocate, Array, Rollout, Shapes, allocate
from asyncrl.rollout.inference_buffers import InferenceBuffers
from asyncrl.rollout.weights import WeightBoard
from asyncrl.rollout.writer import OpenColumns

_ALIGNMENT = 64


@dataclass(frozen=True)
class PolicyArena:
    """The columns of one policy among several: an open one for each stream of its agents, and the full ones."""

    open_columns: OpenColumns
    rollouts: Rollout[Array]


@dataclass(frozen=True)
class Arena:
    """`open_columns` are being written, one for each env. `rollouts` are full, and wait for the learner.

    With several agents the data is in `policies`. Then `open_columns` has only the envs' counters, and
    `rollouts.envs` says which policy has each column. `pool` holds the opponents of self-play.
    """

    open_columns: OpenColumns
    rollouts: Rollout[Array]
    weights: WeightBoard
    inference: InferenceBuffers
    policies: list[PolicyArena]
    pool: list[WeightBoard]


@dataclass(frozen=True)
class ArenaPlan:
    shapes: Shapes
    steps: int
    columns: int
    envs: int
    versions: int

    @property
    def size(self) -> int:
        carver = Carver(None)
        self._build(carver)
        return carver.offset

    def open(self, memory: mmap) -> Arena:
        return self._build(Carver(memory))

    def _build(self, new: Allocate) -> Arena:
        return Arena(
            OpenColumns(self.shapes, self.steps, self.envs, new),
            allocate(self.shapes, self.steps, self.columns, new),
            WeightBoard(self.shapes.weights, self.versions, new),
            InferenceBuffers(self.shapes, self.envs, new),
            [
                PolicyArena(
                    OpenColumns(shapes, self.steps, self.envs * agents, new),
                    allocate(shapes, self.steps, self.columns, new),
                )
                for shapes, agents in self.shapes.policies
            ],
            [WeightBoard(self.shapes.weights, 2, new) for _ in range(self.shapes.snapshots)],
        )


class Carver:
    """Cuts arrays out of `memory` one after another. With no memory it only adds up their sizes."""

    def __init__(self, memory: mmap | None) -> None:
        self._memory = memory
        self.offset = 0

    def __call__(self, shape: tuple[int, ...], dtype: str) -> Array:
        start, count = self.offset, math.prod(shape)
        self.offset += -(-count * np.dtype(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT
        if self._memory is None:
            return np.empty(0)
        return np.frombuffer(self._memory, dtype, count, start).reshape(shape)
