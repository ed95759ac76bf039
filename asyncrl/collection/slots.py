"""Waiting on the ledger."""

from __future__ import annotations

import asyncio

from asyncrl.collection.ledger import Grant, Ledger


class Slots:
    """Starts closed. While it is closed, nobody gets a slot or a batch."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.is_open = False
        self._waiting: dict[int, asyncio.Future[Grant]] = {}
        self._batch: asyncio.Future[list[int]] | None = None

    def set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        self._serve()

    def acquire(self, worker: int) -> asyncio.Future[Grant]:
        self._waiting.pop(worker, None)
        self._waiting[worker] = future = asyncio.get_running_loop().create_future()
        self._serve()
        return future

    def fill(self, worker: int) -> None:
        self.ledger.fill(worker)
        self._serve()

    def abandon(self, worker: int) -> None:
        self.ledger.abandon(worker)
        self._serve()

    def next_batch(self) -> asyncio.Future[list[int]]:
        self._batch = future = asyncio.get_running_loop().create_future()
        self._serve()
        return future

    def release(self, columns: list[int]) -> None:
        self.ledger.release(columns)
        self._serve()

    def _serve(self) -> None:
        if not self.is_open:
            return
        if self._batch is not None and not self._batch.done() and (columns := self.ledger.take()):
            self._batch.set_result(columns)
        for worker, future in list(self._waiting.items()):  # longest wait first
            if not future.done() and (grant := self.ledger.grant(worker)):
                future.set_result(grant)
            if future.done():
                del self._waiting[worker]
