"""Packing each env's stream of transitions into columns. Every kind of env goes through this one writer."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from asyncrl.rollout.data import Allocate, Array, Axes, Rollout, Shapes, allocate, combine, window

#: Some of a writer's envs, by their position in it. A slice is for envs that are all at the same row.
Positions = slice | Array
#: Every env, all at the same row. This is the usual case, and the quickest.
ALL = slice(0, None)
_FEW_COLUMNS = 4


class Acting(Protocol):
    """The policy, as a worker sees it."""

    def pin(self, version: int | None) -> None: ...

    def act(self, obs: list[Array], state: Array, envs: Array) -> tuple[Array, Array, Array, int]: ...


class OpenColumns:
    """The column that each env is filling. It is in shared memory, so it outlives the env's process.

    An env's next row is `steps - handed_in`. Each counter is written only after all that it counts, so whenever the
    process dies, the rows below that one are whole.
    """

    def __init__(self, shapes: Shapes, rows: int, envs: int, new: Allocate) -> None:
        self.store = allocate(shapes, rows, envs, new)
        self.steps = new((envs,), "int64")
        self.handed_in = new((envs,), "int64")
        self.episodes = new((envs,), "int64")


class RolloutWriter:
    """Writes the columns of one worker's envs. A driver calls, for each step: `act`, perhaps `end_episode`, `commit`.

    `obs` has a row for each env. The driver puts an env's newest observation there, and has checked it by the time
    that it calls `commit`, `start_episode` or `start_stream`.
    """

    def __init__(self, shared: OpenColumns, full: Rollout[Array], envs: range, obs: list[Array]) -> None:
        ours = slice(envs.start, envs.stop)
        self._store, self._obs = window(shared.store, envs), obs
        self._copies: list[tuple[Axes, Array, Array]] = []
        combine(lambda *copy: self._copies.append(copy) if copy[1].size else None, self._store, full)
        self._steps, self._handed_in, self._episodes = shared.steps[ours], shared.handed_in[ours], shared.episodes[ours]
        self._obs_pairs = list(zip(self._store.obs, obs, strict=True))
        self._ones = np.ones_like(self._steps)
        self._inherited_steps = self._steps.copy()
        self._store.envs[:] = self._indices = np.array(envs)
        self._state = np.zeros_like(self._store.state)
        self._slot: Sequence[int] = ()
        self.length = len(self._store.rewards)
        self.relabels = bool(self._store.hindsight.size)

    def rows(self) -> Array:
        """How many rows of each env's column are whole."""
        rows: Array = self._steps - self._handed_in
        return rows

    def steps_taken(self, i: int) -> int:
        """By the envs that this process has had at that position."""
        return int(self._steps[i] - self._inherited_steps[i])

    def act(self, which: Positions, actor: Acting) -> Array:
        """Ask the policy for these envs' next raw actions, and note its answer in their next rows."""
        store = self._store
        at: Any
        if which is ALL:
            at, inputs = self._row(0), (self._obs, self._state, self._indices)
        else:
            at = self._rows_of(which), which
            inputs = [leaf[which] for leaf in self._obs], self._state[which], self._indices[which]
        raw, store.behaviour[at], state, store.versions[at] = actor.act(*inputs)
        store.actions[at] = raw
        if state.size:
            self._state[which] = state
        return raw

    def end_episode(self, i: int, terminated: bool, total_reward: float, length: int, infos: list[float]) -> None:
        """The step that is about to be committed is its episode's last, and `obs` holds the final observation."""
        store, at = self._store, (self._row(i), i)
        store.episode_returns[at] = total_reward
        store.episode_lengths[at] = length
        if infos:
            store.episode_infos[at] = infos
        if terminated:
            store.terminated[at] = True
        else:
            store.truncated[at] = True
            for final, leaf in zip(store.final_obs, self._obs, strict=True):
                final[at] = leaf[i]
        self._episodes[i] += length > 0

    def recall(self, i: int) -> None:
        """Put the observation that the env last acted on back into `obs`."""
        for stored, leaf in self._obs_pairs:
            leaf[i] = stored[self._row(i), i]

    def note_hindsight(self, i: int, row: Array) -> None:
        """For the step that is about to be committed. If the writer `relabels`, every step needs it."""
        self._store.hindsight[self._row(i), i] = row

    def commit(self, which: Positions, rewards: Sequence[float] | Array) -> None:
        """Make these envs' steps whole. From here on, no fault loses them."""
        if self._state.size:
            self._state[which, -1] = rewards
        if which is ALL:
            row = self._row(0)
            self._store.rewards[row] = rewards
            for stored, leaf in self._obs_pairs:
                stored[row + 1] = leaf
            self._steps += self._ones
        else:
            rows = self._rows_of(which)
            self._store.rewards[rows, which] = rewards
            for stored, leaf in self._obs_pairs:
                stored[rows + 1, which] = leaf[which]
            self._steps[which] += 1

    def start_episode(self, i: int) -> None:
        """The env was reset after a committed step. Its first observation takes the place of the final one."""
        row = self._row(i)
        for stored, leaf in self._obs_pairs:
            stored[row, i] = leaf[i]
        if self._state.size:
            self._state[i] = 0

    def start_stream(self, i: int) -> None:
        """A newly built env takes over the column. An episode that its predecessor left unfinished is truncated."""
        store, row = self._store, self._row(i)
        self._clear_endings(slice(row, None), i)
        if row == 0:
            store.incarnations[i] += 1
            store.state[i] = 0
        elif not (store.terminated[row - 1, i] or store.truncated[row - 1, i]):
            for final, stored in zip(store.final_obs, store.obs, strict=True):
                final[row - 1, i] = stored[row, i]
            store.truncated[row - 1, i] = True
        self.start_episode(i)

    def take_slot(self, columns: Sequence[int]) -> None:
        """Where the next full columns go."""
        self._slot = columns

    @property
    def room(self) -> int:
        """How many more columns the slot takes."""
        return len(self._slot)

    def hand_in(self, full: Array) -> Array:
        """Move as many of these full columns into the slot as fit, and return those. Their envs can step again."""
        moved = full[: self.room]
        places, self._slot = self._slot[: len(moved)], self._slot[len(moved) :]
        # A few columns are quicker one by one, as an index of several makes a copy of its own.
        if len(moved) <= _FEW_COLUMNS:
            for column, place in zip(moved.tolist(), places, strict=True):
                self._move(column, place)
        else:
            self._move(moved, np.array(places))
        return moved

    def _move(self, columns: Any, places: Any) -> None:
        store = self._store
        rows, *among = store.truncated[:, columns].nonzero()
        for axes, source, target in self._copies:
            if axes is Axes.COLUMN:
                target[places] = source[columns]
            elif axes is not Axes.TRUNCATION:
                target[:, places] = source[:, columns]
            elif len(rows):
                column, place = (columns[among[0]], places[among[0]]) if among else (columns, places)
                target[rows, place] = source[rows, column]
        self._handed_in[columns] += self.length
        self._clear_endings(slice(None), columns)
        store.state[columns] = self._state[columns]
        for stored in store.obs:
            stored[0, columns] = stored[-1, columns]

    def _clear_endings(self, rows: slice, which: int | Array) -> None:
        for array in (self._store.terminated, self._store.truncated, self._store.episode_lengths):
            array[rows, which] = 0

    def _row(self, i: int) -> int:
        return self._steps.item(i) - self._handed_in.item(i)  # type: ignore[no-any-return]

    def _rows_of(self, which: Positions) -> Any:
        return self._row(which.start) if isinstance(which, slice) else self._steps[which] - self._handed_in[which]
