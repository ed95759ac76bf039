"""Who holds which rollout slot, and who may have one. Decisions only."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class Grant(NamedTuple):
    """A slot to fill, and the policy version to fill it with (None for the latest)."""

    first_column: int
    version: int | None


class Ledger:
    """A slot is free, held by one worker, or full until the last of its columns has been learned from.

    A batch is one column per env: the oldest that are ready, whoever made them. Workers get slots while fewer than
    `lag + 1` batches are outstanding, which is the back-pressure.

    `in_step` trades that freedom for repeatability. Batch r is then each worker's r-th rollout, in worker order,
    collected with the weights from exactly `lag` updates earlier.
    """

    def __init__(self, widths: Sequence[int], lag: int, *, in_step: bool) -> None:
        self._widths, self._lag, self._in_step = widths, lag, in_step
        self._batch, self._stride = sum(widths), max(widths)
        # Beyond the limit itself: one grant may overshoot it, and one slot may be part-used.
        slots = (lag + 1) * self._batch // min(widths) + 2
        self.columns = slots * self._stride
        self._free = list(range(slots))[::-1]
        self._held: dict[int, int] = {}
        self._unlearned: dict[int, int] = {}
        self._ready: list[deque[int]] = [deque() for _ in (widths if in_step else [0])]
        self._outstanding = 0
        self._rounds = [0] * len(widths)
        self._batches = 0
        self._versions: deque[int] = deque(maxlen=lag + 1)

    def published(self, version: int) -> None:
        self._versions.append(version)

    def grant(self, worker: int) -> Grant | None:
        assert worker not in self._held
        ahead = self._rounds[worker] - self._batches
        if ahead > self._lag if self._in_step else self._outstanding >= (self._lag + 1) * self._batch:
            return None
        self._held[worker] = slot = self._free.pop()
        self._outstanding += self._widths[worker]
        behind = min(self._lag - ahead, len(self._versions) - 1)
        return Grant(slot * self._stride, self._versions[-1 - behind] if self._in_step else None)

    def fill(self, worker: int) -> None:
        slot, width = self._held.pop(worker), self._widths[worker]
        self._unlearned[slot] = width
        self._rounds[worker] += 1
        self._ready[worker if self._in_step else 0].extend(range(slot * self._stride, slot * self._stride + width))

    def abandon(self, worker: int) -> None:
        """Discard what a worker had in hand. Only once it is reaped: until then it could still write."""
        if worker in self._held:
            self._free.append(self._held.pop(worker))
            self._outstanding -= self._widths[worker]

    def take(self) -> list[int] | None:
        """The next batch's columns, if it is complete."""
        shares = list(zip(self._ready, self._widths if self._in_step else [self._batch], strict=True))
        if any(len(ready) < share for ready, share in shares):
            return None
        return [ready.popleft() for ready, share in shares for _ in range(share)]

    def release(self, columns: list[int]) -> None:
        self._batches += 1
        self._outstanding -= len(columns)
        for column in columns:
            slot = column // self._stride
            self._unlearned[slot] -= 1
            if not self._unlearned[slot]:
                del self._unlearned[slot]
                self._free.append(slot)
