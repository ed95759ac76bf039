"""Prioritised replay (Schaul et al., 2016) of n-step transitions."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from asyncrl.replay.columns import Column, columns_of
from asyncrl.replay.stores import Layout, Plain, Stacked, find_layout
from asyncrl.replay.sum_tree import SumTree
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array

#: In place of a next entry: the step ended the episode; or no step has been taken from this observation.
_TERMINAL, OPEN = -1, -2


@dataclass(slots=True)
class History[A]:
    """N sequences of T steps that hold some transitions, for a network with memory. The first four are [T, N, ...].

    `starts` marks the rows that follow nothing. `now` and `following` are the rows, counted through [T * N], of each
    transition's `obs` and `next_obs`.
    """

    obs: Sequence[A]
    last_actions: A
    last_rewards: A
    starts: A
    now: A
    following: A


@dataclass
class Transitions[A]:
    """The target of each is `returns + discounts * value(next_obs)`. All are [N, ...]."""

    obs: Sequence[A]
    actions: A
    returns: A
    discounts: A
    next_obs: Sequence[A]
    history: History[A] | None = None


class Replay:
    """An entry is one observation, the step taken from it, and the place of the entry that followed.

    So each observation is stored once, and n-step windows run across rollouts by following the links. A window
    ends early at an entry with no step: the newest of a stream, the last before a restart, or a truncated
    episode's final observation. It bootstraps from there.
    """

    _PLACES_PER_ENTRY = 1

    def __init__(self, capacity: int, gamma: float, n_steps: int, most_bytes: float = math.inf, least: int = 0) -> None:
        """The capacity shrinks, though not below `least`, if the observations would take over `most_bytes`."""
        self._most_bytes, self._least = most_bytes, least
        self.capacity, self._gamma, self._n_steps = capacity, gamma, n_steps
        self.layouts: list[Layout] = []
        self._stores: list[Plain | Stacked] = []
        self._tree = SumTree(capacity * self._PLACES_PER_ENTRY)
        #: Counted with an entry's observation against `most_bytes`.
        self._other_bytes = 0
        self._rewards = np.zeros(capacity, np.float32)
        self._next = np.zeros(capacity, np.int64)
        self._entries = 0
        #: By env: its incarnation, and the id of the entry that its next column continues.
        self._newest: dict[int, tuple[int, int]] = {}
        self.steps = 0
        self._added: list[Column] | None = None

    def add(self, rollout: Rollout[Array]) -> Array:
        """Store a batch and return the places of its steps. They are not sampled until they have a priority."""
        columns = columns_of(rollout)
        if not self._stores:  # only data can tell a stack of frames from a picture's colours
            ended = rollout.terminated | rollout.truncated
            self._allocate([find_layout(leaf, ended) for leaf in rollout.obs], columns[0])
        if self._added is not None:
            self._added += columns
        return np.concatenate([self._add_column(column) for column in columns])

    def keep_added(self) -> None:
        """From now on, hold on to each batch until `take_added`, so that it can be saved."""
        self._added = []

    def take_added(self) -> list[Column]:
        if not (added := self._added):
            return []
        self._added = []
        return added

    def restore(self, columns: list[Column], layouts: list[Layout]) -> None:
        """Store saved columns of any length, with a priority of 1. The ring may be smaller than it was."""
        if not self._stores:
            self._allocate(layouts, columns[0])
        # In turns, so that no column overwrites its own entries and a small ring keeps the newest steps of every env.
        envs = [list(group) for _, group in itertools.groupby(columns, lambda column: column.env)]
        length = max(1, self.capacity // (8 * len(envs)))
        parts = ([x.part(row, row + length) for x in env for row in range(0, len(x), length)] for env in envs)
        for part in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*parts))):
            self.prioritize(self._add_column(part), 1.0)

    def end_streams(self) -> None:
        """No later column continues an earlier one, whatever its incarnation."""
        self._newest.clear()

    def scale_priorities(self, factor: float) -> None:
        self._tree.scale(factor)

    def prioritize(self, places: Array, priorities: Array | float) -> None:
        self._tree.set(places, priorities)

    def sample(self, count: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Places drawn in proportion to their priorities, and those priorities."""
        while True:
            places = self._tree.find(random.random(count))
            if (intact := self._intact(places)).all():
                return places, self._tree.get(places)
            self._tree.set(places[~intact], 0.0)

    def read(self, places: Array) -> Transitions[Array]:
        return self._read(places)

    def _intact(self, places: Array) -> Array:
        intact = np.ones(len(places), bool)
        for store in self._stores:
            intact &= store.intact(places)
        return intact

    def _read(self, places: Array, single: Array | None = None) -> Transitions[Array]:
        """The windows marked in `single` span one step."""
        returns, discounts, last = np.zeros(len(places), np.float32), np.ones(len(places), np.float32), places
        for k in range(self._n_steps):
            following = self._next[last]
            if k and single is not None:
                following[single] = OPEN
            steps = following != OPEN
            returns += steps * discounts * self._rewards[last]
            discounts *= np.where(steps, self._gamma * (following != _TERMINAL), 1).astype(np.float32)
            last = np.where(following >= 0, following, last)
        obs, next_obs = ([store.read(at) for store in self._stores] for at in (places, last))
        return Transitions(obs, self._actions[places], returns, discounts, next_obs)

    def _allocate(self, layouts: list[Layout], column: Column) -> None:
        fitting = self._most_bytes / (sum(layout.entry_bytes for layout in layouts) + self._other_bytes)
        self.capacity = int(min(self.capacity, max(fitting, self._least)))
        self.layouts, self._stores = layouts, [layout.store(self.capacity) for layout in layouts]
        self._actions = np.zeros((self.capacity, column.actions.shape[1]), np.float32)

    def _add_column(self, column: Column) -> Array:
        terminated, truncated = column.terminated, column.truncated
        known, first = self._newest.get(column.env, (None, 0))
        # An entry in the older half of the ring is not worth continuing: it is about to be overwritten.
        if known != column.incarnation or first < self._entries - self.capacity // 2:
            first = self._entries
            self._append([leaf[:1] for leaf in column.obs], np.array([-1]))
        steps: Array = np.append(first, self._entries + np.arange(len(column) - 1)) % self.capacity
        after = self._append([leaf[1:] for leaf in column.obs], np.where(terminated | truncated, -1, steps))
        self._newest[column.env] = column.incarnation, self._entries - 1
        if truncated.any():
            after[truncated] = self._append(column.final_obs, steps[truncated])
        self._next[steps] = np.where(terminated, _TERMINAL, after)
        self._actions[steps], self._rewards[steps] = column.actions, column.rewards
        self.steps += len(column)
        return steps

    def _retire(self, places: Array) -> None:
        self._tree.set(places, 0.0)

    def _append(self, obs: list[Array], previous: Array) -> Array:
        places = (self._entries + np.arange(len(previous))) % self.capacity
        if self._entries + len(places) > self.capacity:
            self._retire(places)
        self._entries += len(places)
        self._next[places] = OPEN
        for store, values in zip(self._stores, obs, strict=True):
            store.write(places, values, previous)
        return places
