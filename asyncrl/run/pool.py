"""What the rest of a run asks of its env workers, whether they are on this machine or on a cluster."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from asyncrl.rollout.arena import ArenaPlan
from asyncrl.rollout.messages import EnvReport, StepTiming
from asyncrl.run.context import Context, Later
from asyncrl.run.ledger import Grant
from asyncrl.run.placement import Placement
from asyncrl.run.seat import Glance, Seat
from asyncrl.run.slots import Slots


@dataclass(frozen=True)
class Sample:
    """What worker 0 found out from the first env."""

    report: EnvReport
    timing: StepTiming | None


@dataclass(frozen=True)
class Orders:
    arena: ArenaPlan
    model: bytes | None
    in_step: bool


class SlotSource(Protocol):
    """A worker's side of `Slots`."""

    def acquire(self, worker: int) -> asyncio.Future[Grant]: ...

    def fill(self, worker: int) -> None: ...

    def abandon(self, worker: int) -> None: ...


class Pool(ABC):
    """Start-up settles `sample`, then `placement`, then `orders`. A replacement finds them settled."""

    #: Set before `orders` is settled.
    slots: Slots

    def __init__(self, context: Context) -> None:
        self.context = context
        self.inference: Seat | None = None
        self.sample: Later[Sample] = Later()
        self.placement: Later[Placement] = Later()
        self.orders: Later[Orders] = Later()

    @property
    @abstractmethod
    def seats(self) -> Sequence[Seat]:
        """Its children on this machine."""

    @abstractmethod
    def begin(self, tasks: asyncio.TaskGroup) -> None:
        """Start what it takes to settle `sample`."""

    @abstractmethod
    def place(self, sample: Sample, tasks: asyncio.TaskGroup, *, gpu: bool) -> Placement:
        """Decide how many workers there are, and start them."""

    @abstractmethod
    async def started(self) -> None:
        """Wait until every worker has built its envs."""

    @abstractmethod
    def glances(self) -> list[Glance]:
        """One for each worker."""

    @abstractmethod
    def status(self) -> list[dict[str, Any]]:
        """One entry for each worker."""

    @abstractmethod
    def replace_on_request(self, number: int) -> None: ...

    async def stacks_elsewhere(self) -> list[dict[str, object]]:
        return []
