"""Prioritised replay (Schaul et al., 2016) of n-step transitions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from asyncrl.replay.stores import Plain, Stacked, find_layout
from asyncrl.replay.sum_tree import SumTree
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array, final_rows

A = TypeVar("A")
#: In place of a next entry: the step ended the episode; or no step has been taken from this observation.
_TERMINAL, _OPEN = -1, -2


@dataclass
class Transitions(Generic[A]):
    """The target of each is `returns + discounts * value(next_obs)`. All are [N, ...]."""

    obs: Sequence[A]
    actions: A
    returns: A
    discounts: A
    next_obs: Sequence[A]


class Replay:
    """An entry is one observation, the step taken from it, and the place of the entry that followed.

    So each observation is stored once, and n-step windows run across rollouts by following the links. A window
    ends early at an entry with no step: the newest of a stream, the last before a restart, or a truncated
    episode's final observation. It bootstraps from there.
    """

    def __init__(self, capacity: int, gamma: float, n_steps: int, most_bytes: float = math.inf, least: int = 0) -> None:
        """The capacity shrinks, though not below `least`, if the observations would take over `most_bytes`."""
        self._most_bytes, self._least = most_bytes, least
        self.capacity, self._gamma, self._n_steps = capacity, gamma, n_steps
        self._stores: list[Plain | Stacked] = []
        self._tree = SumTree(capacity)
        self._rewards = np.zeros(capacity, np.float32)
        self._next = np.zeros(capacity, np.int64)
        self._entries = 0
        #: By env: its incarnation, and the id of the entry that its next column continues.
        self._newest: dict[int, tuple[int, int]] = {}
        self.steps = 0

    def add(self, rollout: Rollout[Array]) -> Array:
        """Store a batch and return the places of its steps. They are not sampled until they have a priority."""
        if not self._stores:
            self._allocate(rollout)
        finals = final_rows(rollout.truncated)
        self.steps += rollout.rewards.size
        return np.concatenate([self._add_column(rollout, b, finals[:, b]) for b in range(len(rollout.envs))])

    def prioritize(self, places: Array, priorities: Array | float) -> None:
        self._tree.set(places, priorities)

    def sample(self, count: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Places drawn in proportion to their priorities, and those priorities."""
        while True:
            places = self._tree.find(random.random(count))
            intact = np.ones(count, bool)
            for store in self._stores:
                intact &= store.intact(places)
            if intact.all():
                return places, self._tree.get(places)
            self._tree.set(places[~intact], 0.0)

    def read(self, places: Array) -> Transitions[Array]:
        returns, discounts, last = np.zeros(len(places), np.float32), np.ones(len(places), np.float32), places
        for _ in range(self._n_steps):
            following = self._next[last]
            steps = following != _OPEN
            returns += steps * discounts * self._rewards[last]
            discounts *= np.where(steps, self._gamma * (following != _TERMINAL), 1).astype(np.float32)
            last = np.where(following >= 0, following, last)
        obs, next_obs = ([store.read(at) for store in self._stores] for at in (places, last))
        return Transitions(obs, self._actions[places], returns, discounts, next_obs)

    def _allocate(self, rollout: Rollout[Array]) -> None:
        """Only data can tell a stack of frames from a picture's colours, so the stores wait for the first batch."""
        ended = rollout.terminated | rollout.truncated
        layouts = [find_layout(leaf, ended) for leaf in rollout.obs]
        fitting = self._most_bytes / sum(layout.entry_bytes for layout in layouts)
        self.capacity = int(min(self.capacity, max(fitting, self._least)))
        self._stores = [layout.store(self.capacity) for layout in layouts]
        self._actions = np.zeros((self.capacity, rollout.actions.shape[2]), np.float32)

    def _add_column(self, rollout: Rollout[Array], b: int, finals: Array) -> Array:
        env, incarnation = int(rollout.envs[b]), int(rollout.incarnations[b])
        terminated, truncated = rollout.terminated[:, b], rollout.truncated[:, b]
        known, first = self._newest.get(env, (None, 0))
        # An entry in the older half of the ring is not worth continuing: it is about to be overwritten.
        if known != incarnation or first < self._entries - self.capacity // 2:
            first = self._entries
            self._append([leaf[:1, b] for leaf in rollout.obs], np.array([-1]))
        steps: Array = np.append(first, self._entries + np.arange(len(terminated) - 1)) % self.capacity
        after = self._append([leaf[1:, b] for leaf in rollout.obs], np.where(terminated | truncated, -1, steps))
        self._newest[env] = incarnation, self._entries - 1
        if truncated.any():
            after[truncated] = self._append([leaf[finals[truncated]] for leaf in rollout.final_obs], steps[truncated])
        self._next[steps] = np.where(terminated, _TERMINAL, after)
        self._actions[steps], self._rewards[steps] = rollout.actions[:, b], rollout.rewards[:, b]
        return steps

    def _append(self, obs: list[Array], previous: Array) -> Array:
        places = (self._entries + np.arange(len(previous))) % self.capacity
        if self._entries + len(places) > self.capacity:
            self._tree.set(places, 0.0)
        self._entries += len(places)
        self._next[places] = _OPEN
        for store, values in zip(self._stores, obs, strict=True):
            store.write(places, values, previous)
        return places
