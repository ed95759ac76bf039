"""The layout of a run's shared memory. Each process derives the same one from the same plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from mmap import mmap

import numpy as np

from asyncrl.rollout.data import Allocate, Array, Rollout, Shapes, allocate, gather, scatter
from asyncrl.rollout.inference_buffers import InferenceBuffers
from asyncrl.rollout.weights import WeightBoard
from asyncrl.rollout.writer import OpenColumns

_ALIGNMENT = 64


@dataclass(frozen=True)
class PolicyArena:
    """The columns of one policy among several: an open one for each stream of its agents, and the full ones."""

    open_columns: OpenColumns
    rollouts: Rollout[Array]
    inference: InferenceBuffers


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

    @property
    def boards(self) -> list[WeightBoard]:
        return [self.weights, *self.pool]

    def by_policy(self, columns: Sequence[int]) -> list[tuple[Rollout[Array], Array]]:
        """Each policy's store, with those of these full columns that are its own."""
        places = np.asarray(columns, int)
        owners = self.rollouts.envs[places]
        return [(policy.rollouts, places[owners == number]) for number, policy in enumerate(self.policies)]

    def pack(self, columns: Sequence[int]) -> list[Rollout[Array]]:
        """A copy of full columns, for another machine."""
        return [gather(self.rollouts, columns), *(gather(*part) for part in self.by_policy(columns))]

    def unpack(self, packed: list[Rollout[Array]], columns: Sequence[int]) -> None:
        scatter(packed[0], self.rollouts, columns)
        for batch, (store, places) in zip(packed[1:], self.by_policy(columns), strict=True):
            scatter(batch, store, places.tolist())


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
                    InferenceBuffers(shapes, self.envs * agents, new),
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
