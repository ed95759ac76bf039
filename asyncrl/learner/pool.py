"""The earlier versions that self-play is against, and the rating of the current one."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from asyncrl.agents.self_play import POOL_SIZE, RATING, rated
from asyncrl.rollout.data import Array
from asyncrl.rollout.weights import WeightBoard

_FIRST_INTERVAL = 8
_COUNTERS, _SNAPSHOTS = "self_play/counters", "self_play/snapshots/"


class SnapshotPool:
    """The snapshots span the whole run evenly: when there is no room, every second one goes and the interval doubles.

    The first is the policy that the run began with, which has a rating of 0.
    """

    def __init__(self, saved: Mapping[str, torch.Tensor]) -> None:
        counters = saved[_COUNTERS].tolist() if _COUNTERS in saved else [0, 0, _FIRST_INTERVAL, 0]
        self.rating = float(counters[0])
        self.games, self._interval, self._waited = map(int, counters[1:])
        self._snapshots: list[dict[str, torch.Tensor]] = []
        for key, tensor in saved.items():
            if key.startswith(_SNAPSHOTS):
                place, _, name = key.removeprefix(_SNAPSHOTS).partition("/")
                if int(place) == len(self._snapshots):
                    self._snapshots.append({})
                self._snapshots[int(place)][name] = tensor

    def attach(self, boards: list[WeightBoard], weights: Mapping[str, Array]) -> None:
        self._boards = boards
        if not self._snapshots:
            self._take(weights)
        self._publish(0)

    def note(self, results: Iterable[list[float]], weights: Mapping[str, Array]) -> None:
        """Take the opponent's rating and the score of each game in a batch, and the weights after it."""
        for opponent, result in results:
            if not math.isnan(result):
                self.rating = rated(self.rating, self.games, opponent, result)
                self.games += 1
        self._waited += self.games > 0
        if self._waited >= self._interval:
            self._waited, first_new = 0, len(self._snapshots)
            if first_new == POOL_SIZE:
                self._snapshots, first_new = self._snapshots[::2], 0
                self._interval *= 2
            self._take(weights)
            self._publish(first_new)

    def tensors(self) -> dict[str, torch.Tensor]:
        counters = torch.tensor([self.rating, self.games, self._interval, self._waited], dtype=torch.float64)
        return {_COUNTERS: counters} | {
            f"{_SNAPSHOTS}{place}/{name}": tensor
            for place, snapshot in enumerate(self._snapshots)
            for name, tensor in snapshot.items()
        }

    def __len__(self) -> int:
        return len(self._snapshots)

    def _take(self, weights: Mapping[str, Array]) -> None:
        weights = {**weights, RATING: np.array([self.rating])}
        self._snapshots.append({name: torch.tensor(array) for name, array in weights.items()})

    def _publish(self, first: int) -> None:
        """The boards beyond the last snapshot keep what they had, which is still an earlier version."""
        for board, snapshot in zip(self._boards[first:], self._snapshots[first:], strict=False):
            board.publish({name: tensor.numpy() for name, tensor in snapshot.items()})
