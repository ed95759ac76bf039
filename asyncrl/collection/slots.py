"""Waiting on the ledger."""

import asyncio
import math
from dataclasses import dataclass

from asyncrl.collection.ledger import Ledger, Slot


@dataclass
class _Request:
    width: int
    answer: asyncio.Future[Slot]
    #: Until then, it is refused a slot whose steps the run would have no use for.
    patient_until: float
    reminder: asyncio.TimerHandle | None = None


class Slots:
    """Starts closed. While it is closed, nobody gets a slot or a batch.

    Near the end of a run, a worker gets no slot if the others hold all that the last batches need. One of those may
    hang, so that lasts only for about two of the worker's own rollouts.
    """

    def __init__(self, ledger: Ledger, *, lockstep: bool) -> None:
        self.ledger, self._lockstep = ledger, lockstep
        self.is_open = False
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[int, _Request] = {}
        self._batch: asyncio.Future[list[int]] | None = None
        self._batches_left = math.inf
        self._granted_at: dict[int, float] = {}
        self._rollout_s: dict[int, float] = {}

    def set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        self._serve()

    def acquire(self, worker: int, width: int) -> asyncio.Future[Slot]:
        self._waiting.pop(worker, None)
        patience_s = 1 + 2 * self._rollout_s.get(worker, 0)
        self._waiting[worker] = request = _Request(width, self._loop.create_future(), self._loop.time() + patience_s)
        self._serve()
        return request.answer

    def give_back(self, worker: int, filled: int) -> None:
        if worker in self._granted_at:
            self._rollout_s[worker] = self._loop.time() - self._granted_at.pop(worker)
        self.ledger.give_back(worker, filled)
        self._serve()

    def next_batch(self, batches_left: float) -> asyncio.Future[list[int]]:
        """`batches_left` is how many the run still needs, this one included."""
        self._batch, self._batches_left = self._loop.create_future(), batches_left
        self._serve()
        return self._batch

    def release(self, columns: list[int]) -> None:
        self._batches_left -= 1
        self.ledger.release(columns)
        self._serve()

    def _serve(self) -> None:
        if not self.is_open:
            return
        if self._batch is not None and not self._batch.done() and (columns := self.ledger.take()):
            self._batch.set_result(columns)
        for worker, request in list(self._waiting.items()):  # longest wait first
            wanted = not request.answer.done() and self._is_of_use(request)
            if wanted and (slot := self.ledger.grant(worker, request.width)):
                self._granted_at[worker] = self._loop.time()
                request.answer.set_result(slot)
            if request.answer.done():
                del self._waiting[worker]

    def _is_of_use(self, request: _Request) -> bool:
        if self._lockstep or self.ledger.outstanding < self._batches_left * self.ledger.batch:
            return True
        if self._loop.time() < request.patient_until:
            if request.reminder is None:
                request.reminder = reminder = self._loop.call_at(request.patient_until + 0.01, self._serve)
                request.answer.add_done_callback(lambda _: reminder.cancel())
            return False
        return self._batch is not None and not self._batch.done()
