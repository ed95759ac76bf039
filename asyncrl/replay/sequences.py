"""A replay that gives each transition with the steps that led up to it, after R2D2 (Kapturowski et al., 2019)."""

from typing import Any

import numpy as np

from asyncrl.replay.buffer import OPEN, History, Replay
from asyncrl.rollout.data import Array


class SequenceReplay(Replay):
    """A sequence is a burn-in of `length` rows, then `length` rows to learn from, then those that they bootstrap from.

    It never leaves its episode. Rows beyond either end repeat that end, and nothing is learned from them.
    """

    def __init__(self, length: int, *args: Any) -> None:
        """The other arguments are those of `Replay`."""
        super().__init__(*args)
        self._length = length
        self._before = np.zeros(self.capacity, np.int64)

    def prioritize(self, places: Array, priorities: Array | float) -> None:
        """All steps are equally likely, since a step is drawn together with its neighbours."""
        super().prioritize(places, 1.0)

    def sample_sequences(self, count: int, random: np.random.Generator) -> tuple[Array, History[Array]]:
        """The places of `count` steps to learn from, and their sequences.

        Each sequence lies at a random offset round a drawn step. One that its episode cuts short repeats its steps,
        so that a step near either end is learned from as often as any other.
        """
        length, sequences = self._length, -(-count // self._length)
        anchor_rows = length + random.integers(length, size=sequences)
        places, first, last = self._chains(self.sample(sequences, random)[0], anchor_rows)
        columns = np.arange(sequences)
        lowest = np.maximum(first, length)
        highest = np.minimum(last - (self._next[places[last, columns]] == OPEN), 2 * length - 1)
        rows = lowest + (anchor_rows - lowest + np.arange(length)[:, None]) % (highest + 1 - lowest)
        now, following = (
            (x * sequences + columns).ravel()[:count] for x in (rows, np.minimum(rows + self._n_steps, last))
        )
        earlier, starts = np.roll(places, 1, 0), np.arange(len(places))[:, None] <= first
        obs = [store.read(places.ravel()) for store in self._stores]
        obs = [leaf.reshape(*places.shape, *leaf.shape[1:]) for leaf in obs]
        return places.ravel()[now], History(obs, self._actions[earlier], self._rewards[earlier], starts, now, following)

    def _chains(self, anchors: Array, anchor_rows: Array) -> tuple[Array, Array, Array]:
        """Places [T, N] with each anchor in its row, and the first and the last row of each column that is real."""
        rows = 2 * self._length + self._n_steps
        back, ahead = [anchors], [anchors]
        for _ in range(2 * self._length - 1):
            before = self._before[back[-1]]
            # An entry that has been overwritten no longer leads here.
            linked = (before >= 0) & (self._next[before] == back[-1]) & self._intact(before)
            back.append(np.where(linked, before, back[-1]))
        for _ in range(rows - self._length - 1):
            following = self._next[ahead[-1]]
            ahead.append(np.where(following >= 0, following, ahead[-1]))
        offsets = np.arange(rows)[:, None] - anchor_rows + len(back) - 1
        places = np.take_along_axis(np.stack([*reversed(back), *ahead[1:]]), offsets, 0)
        return places, (places == places[0]).sum(0) - 1, rows - (places == places[-1]).sum(0)

    def _append(self, obs: list[Array], previous: Array) -> Array:
        places = super()._append(obs, previous)
        self._before[places] = previous
        return places
