"""Who holds which columns of the shared rollouts, and who may have some. Decisions only."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple


class Slot(NamedTuple):
    """The columns that a worker may fill, in order, and the policy version to act with (None for the latest)."""

    columns: Sequence[int]
    version: int | None


class Ledger:
    """A column is free, held in a worker's slot, or full until it has been learned from.

    A batch is as many columns as there are envs: the oldest that are full, whoever made them. Workers get slots
    while fewer than `lag + 1` batches are outstanding, which is the back-pressure.

    `lockstep` trades that freedom for repeatability. Batch r is then each worker's r-th rollout, in worker order,
    collected with the weights from exactly `lag` updates earlier. The workers' `widths` must then stay as they are.
    """

    def __init__(self, widths: Sequence[int], lag: int, *, lockstep: bool) -> None:
        self._widths, self._lag, self._lockstep = widths, lag, lockstep
        self.batch = sum(widths)
        self.columns = (lag + 1) * self.batch + max(widths)  # the last slot may overshoot the limit
        self._free = list(range(self.columns))
        self._held: dict[int, list[int]] = {}
        self._full: defaultdict[int, deque[int]] = defaultdict(deque)
        self._filled: Counter[int] = Counter()
        self._batches = 0
        self._versions: deque[int] = deque(maxlen=lag + 1)

    @property
    def outstanding(self) -> int:
        """The columns that are held, full or being learned from."""
        return self.columns - len(self._free)

    def published(self, version: int) -> None:
        self._versions.append(version)

    def grant(self, worker: int, width: int) -> Slot | None:
        """A slot with a column for each of the worker's envs, unless collection is too far ahead."""
        assert worker not in self._held
        version = None
        if self._lockstep:
            rollouts, salvaged = divmod(self._filled[worker], width)
            if (ahead := rollouts - self._batches) > self._lag:
                return None
            width -= salvaged
            version = self._versions[-1 - min(self._lag - ahead, len(self._versions) - 1)]
        elif self.outstanding >= (self._lag + 1) * self.batch:
            return None
        self._held[worker] = columns = self._free[-width:]
        del self._free[-width:]
        return Slot(columns, version)

    def give_back(self, worker: int, filled: int) -> None:
        """Take back any slot of the worker's, of which the first `filled` columns are full.

        If its process has failed, that must be reaped by now. Until then it could still write.
        """
        columns = self._held.pop(worker, [])
        self._full[worker if self._lockstep else 0].extend(columns[:filled])
        self._free += columns[filled:]
        self._filled[worker] += filled

    def take(self) -> list[int] | None:
        """The next batch's columns, if it is complete."""
        shares = list(enumerate(self._widths if self._lockstep else [self.batch]))
        if any(len(self._full[queue]) < share for queue, share in shares):
            return None
        return [self._full[queue].popleft() for queue, share in shares for _ in range(share)]

    def release(self, columns: list[int]) -> None:
        """The batch has been learned from."""
        self._batches += 1
        self._free += columns
