"""What the rest of a run asks of its env workers, whether they are on this machine or on a cluster."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from asyncrl.collection.ledger import Slot
from asyncrl.collection.placement import Placement
from asyncrl.collection.slots import Slots
from asyncrl.context import Context, SetOnce
from asyncrl.envs.health import Outage
from asyncrl.envs.messages import Answers, EnvCall, EnvProbe
from asyncrl.errors import Fault
from asyncrl.process.supervised import ChildStatus, Supervised
from asyncrl.rollout.arena import ArenaPlan
from asyncrl.telemetry.status import Stack, WorkerStatus

_RETRY_S = 0.05
_MOST_INFO_NAMES = 1000


@dataclass(frozen=True)
class CollectionPlan:
    """`model` is the pickled config, from which a worker builds a policy of its own.

    With several agents, `lineup` is their pickled `Lineup`. Both may name the user's code.
    """

    arena: ArenaPlan
    model: bytes
    lockstep: bool
    lineup: bytes | None = None


class SlotSource(Protocol):
    """A worker's side of `Slots`."""

    def acquire(self, worker: int, width: int) -> asyncio.Future[Slot]: ...

    def give_back(self, worker: int, filled: int) -> None: ...


class Pool(ABC):
    """Start-up settles `probe`, then `placement`, then `plan`. A replacement finds them settled."""

    #: Set before `plan` is settled.
    slots: Slots

    def __init__(self, context: Context) -> None:
        self.context = context
        self.inference: Supervised | None = None
        self.probe: SetOnce[EnvProbe] = SetOnce()
        self.placement: SetOnce[Placement] = SetOnce()
        self.plan: SetOnce[CollectionPlan] = SetOnce()
        #: The user's calls that every new env gets, by their key, oldest first.
        self.remembered: dict[tuple[str, str], EnvCall] = {}
        #: What the envs' infos have been seen to hold, for a warning about a key that they do not.
        self.info_names: set[str] = set()

    @property
    @abstractmethod
    def handles(self) -> Sequence[Supervised]:
        """Its children on this machine."""

    @abstractmethod
    def begin(self, tasks: asyncio.TaskGroup) -> None:
        """Start what it takes to settle `probe`."""

    @abstractmethod
    def place(self, probe: EnvProbe, *, gpu: bool) -> Placement:
        """Decide how many workers there are, and start them."""

    def adopt(self, plan: CollectionPlan) -> None:
        """Shared memory has its size now, and collection can begin."""
        self.plan.settle(plan)

    @abstractmethod
    async def started(self) -> None:
        """Wait until every worker has built its envs."""

    @abstractmethod
    def child_statuses(self) -> list[ChildStatus]:
        """One for each worker."""

    @abstractmethod
    def status(self) -> list[WorkerStatus]:
        """One for each worker, in the same order."""

    @abstractmethod
    def outage(self) -> Outage | None: ...

    @abstractmethod
    def replace_on_request(self, number: int) -> None: ...

    def note_info_names(self, names: Iterable[str]) -> None:
        if len(self.info_names) < _MOST_INFO_NAMES:
            self.info_names.update(names)

    @property
    def latest_remembered(self) -> int:
        return max((call.number for call in self.remembered.values()), default=0)

    async def call(self, call: EnvCall) -> Answers:
        """Make the call on every env. A worker that is being replaced is waited for, and then asked."""
        answers, envs = Answers(), set(range(self.context.config.env.count))
        while True:
            answers |= await self.ask(call, envs - answers.keys())
            if any(isinstance(answer, Fault) for answer in answers.values()):
                return answers
            if envs <= answers.keys():
                break
            await asyncio.sleep(_RETRY_S)
        if call.remember:
            self.remembered = {key: each for key, each in self.remembered.items() if key != call.key} | {call.key: call}
        return answers

    @abstractmethod
    async def ask(self, call: EnvCall, envs: set[int]) -> Answers:
        """The answers of those workers that hold some of `envs` and can answer now."""

    async def stacks_elsewhere(self) -> list[Stack]:
        return []
