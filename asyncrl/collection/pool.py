"""What the rest of a run asks of its env workers, whether they are on this machine or on a cluster."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from asyncrl.collection.ledger import Grant
from asyncrl.collection.placement import Placement
from asyncrl.collection.slots import Slots
from asyncrl.context import Context, SetOnce
from asyncrl.envs.messages import EnvReport, StepTiming
from asyncrl.process.supervised import ChildStatus, Supervised
from asyncrl.rollout.arena import ArenaPlan


@dataclass(frozen=True)
class EnvProbe:
    """What worker 0 found out from the first env."""

    report: EnvReport
    timing: StepTiming | None


@dataclass(frozen=True)
class CollectionPlan:
    arena: ArenaPlan
    model: bytes | None
    in_step: bool


class SlotSource(Protocol):
    """A worker's side of `Slots`."""

    def acquire(self, worker: int) -> asyncio.Future[Grant]: ...

    def fill(self, worker: int) -> None: ...

    def abandon(self, worker: int) -> None: ...


class Pool(ABC):
    """Start-up settles `sample`, then `placement`, then `plan`. A replacement finds them settled."""

    #: Set before `plan` is settled.
    slots: Slots

    def __init__(self, context: Context) -> None:
        self.context = context
        self.inference: Supervised | None = None
        self.probe: SetOnce[EnvProbe] = SetOnce()
        self.placement: SetOnce[Placement] = SetOnce()
        self.plan: SetOnce[CollectionPlan] = SetOnce()

    @property
    @abstractmethod
    def handles(self) -> Sequence[Supervised]:
        """Its children on this machine."""

    @abstractmethod
    def begin(self, tasks: asyncio.TaskGroup) -> None:
        """Start what it takes to settle `sample`."""

    @abstractmethod
    def place(self, sample: EnvProbe, tasks: asyncio.TaskGroup, *, gpu: bool) -> Placement:
        """Decide how many workers there are, and start them."""

    @abstractmethod
    async def started(self) -> None:
        """Wait until every worker has built its envs."""

    @abstractmethod
    def child_statuses(self) -> list[ChildStatus]:
        """One for each worker."""

    @abstractmethod
    def status(self) -> list[dict[str, Any]]:
        """One entry for each worker."""

    @abstractmethod
    def replace_on_request(self, number: int) -> None: ...

    async def stacks_elsewhere(self) -> list[dict[str, object]]:
        return []
