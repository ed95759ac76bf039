"""A replay that also holds each step under goals that were achieved later in its episode."""

from typing import Any

import numpy as np

from asyncrl.envs.goals import REACH, RELABELS, Goals
from asyncrl.replay.buffer import Replay, Transitions
from asyncrl.replay.columns import Column
from asyncrl.rollout.data import Array


class GoalReplay(Replay):
    """A relabelled transition has a place and a priority of its own, and shares its observations with the real one.

    It is kept with the entry whose step achieved the goal: place `k * span + entry` is that entry's kth, and k = 0
    is the real step. It spans one step, as the env was not asked what the following ones pay under that goal.
    """

    _PLACES_PER_ENTRY = 1 + RELABELS

    def __init__(self, goals: Goals, *args: Any) -> None:
        """The other arguments are those of `Replay`."""
        super().__init__(*args)
        self._goals, self._span = goals, self.capacity
        self._other_bytes = goals.row.itemsize
        #: By env: its incarnation, and the ids of the entries of its latest steps.
        self._recent: dict[int, tuple[int, Array]] = {}

    def read(self, places: Array) -> Transitions[Array]:
        relabelled, entries, k = self._split(places)
        steps = places.copy()
        steps[relabelled] = self._sources[entries, k] % self.capacity
        drawn, rows = self._read(steps, single=relabelled), self._rows[entries]
        each = np.arange(len(rows))
        drawn.returns[relabelled] = rows["rewards"][each, k]
        drawn.discounts[relabelled] *= ~rows["ends"][each, k]
        for leaf in self._goals.desired:
            drawn.obs[leaf][relabelled] = drawn.next_obs[leaf][relabelled] = rows["goal"][str(leaf)]
        return drawn

    def end_streams(self) -> None:
        super().end_streams()
        self._recent.clear()

    def _intact(self, places: Array) -> Array:
        """A step is older than the goal that it is given, and so is overwritten first."""
        relabelled, entries, k = self._split(places)
        steps, sources = places.copy(), self._sources[entries, k]
        steps[relabelled] = sources % self.capacity
        intact = super()._intact(steps)
        intact[relabelled] &= sources >= self._entries - self.capacity
        return intact

    def _split(self, places: Array) -> tuple[Array, Array, Array]:
        """Which are relabelled; and for those, the entry with the goal, and which of its transitions they are."""
        relabelled = places >= self._span
        k, entries = np.divmod(places[relabelled], self._span)
        return relabelled, entries, k - 1

    def _allocate(self, *args: Any) -> None:
        super()._allocate(*args)
        self._rows = np.zeros(self.capacity, self._goals.row)
        self._sources = np.zeros((self.capacity, RELABELS), np.int64)

    def _add_column(self, column: Column) -> Array:
        steps = super()._add_column(column)
        known, earlier = self._recent.get(column.env, (None, steps[:0]))
        newest = self._entries - 1
        ids = np.append(
            earlier if known == column.incarnation else steps[:0], newest - (newest - steps) % self.capacity
        )
        self._recent[column.env] = column.incarnation, ids[-REACH:]
        if column.hindsight.shape[1] != self._goals.row.itemsize:  # it was saved by a run that did not relabel
            return steps
        self._rows[steps] = rows = np.ascontiguousarray(column.hindsight).view(self._goals.row)[:, 0]
        # The start of the episode may be missing here, as when only a part of a saved replay is left.
        at = np.arange(len(ids) - len(steps), len(ids))[:, None] + 1 - rows["back"]
        self._sources[steps] = sources = ids.take(at, mode="clip")
        t, k = ((rows["back"] > 0) & (at >= 0) & (sources >= self._entries - self.capacity)).nonzero()
        return np.append(steps, (k + 1) * self._span + steps[t])

    def _retire(self, places: Array) -> None:
        super()._retire((np.arange(self._PLACES_PER_ENTRY)[:, None] * self._span + places).ravel())
