"""One worker, as the supervisor sees it, and the news of it that the user's thread gets."""

import contextlib
import socket
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from asyncrl.envs.messages import EnvFailed, EnvWarning, StepTiming
from asyncrl.envs.supervised import EnvGroup
from asyncrl.errors import Fault
from asyncrl.process.child import Child, ChildFault
from asyncrl.vector.line import Line
from asyncrl.vector.messages import Plan

if TYPE_CHECKING:
    from asyncrl.vector.service import VectorWorker
    from asyncrl.vector.supervisor import Supervisor


@dataclass(frozen=True)
class WorkerUp:
    """From now on the line is the user's thread's to close, which it does when the worker is lost."""

    number: int
    line: Line


@dataclass(frozen=True)
class WorkerLost:
    """Its process has ended, and writes to shared memory no more. In `plan`, new workers may have some of its envs."""

    number: int
    fault: Fault
    plan: Plan


@dataclass(frozen=True)
class EnvLost:
    index: int
    fault: Fault


class WorkerHandle(EnvGroup["VectorWorker"]):
    def __init__(self, supervisor: Supervisor, number: int, envs: range) -> None:
        service = "asyncrl.vector.service:VectorWorker"
        super().__init__(supervisor.context, f"worker {number}", service, envs, supervisor.health)
        self._role = replace(self._role, direct=True)
        self._supervisor, self._number = supervisor, number
        self._line: Line | None = None
        self._cause = _ON_REQUEST

    async def work(self, child: Child[VectorWorker]) -> None:
        supervisor, context = self._supervisor, self.context
        await self.load(child, context.seeds.at(self._number, self.incarnation))
        if supervisor.plan.value is None:
            await self._probe(child)
        plan = await supervisor.plan.get()
        self.limit_each_env = plan.probe.coroutine
        assert child.direct is not None
        self._line, self._cause, self.state = Line(child.direct), _ON_REQUEST, "collecting"
        child.may_rest = self._line.is_our_turn
        self._begin_life()
        supervisor.tell(WorkerUp(self._number, self._line))
        await child.during(child.call(child.service.serve, context.children.segment, plan, self.envs, self.rules))
        raise ChildFault(child.attribute(Fault("crash", "closed its socket to the trainer")))

    def on_notice(self, notice: EnvFailed | EnvWarning) -> None:
        self._reproduce = ""
        super().on_notice(notice)
        if isinstance(notice, EnvFailed) and self._verdict is None:
            assert self.child is not None
            fault = replace(self.child.attribute(notice.fault), journal=None, reproduce=self._reproduce)
            self._supervisor.tell(EnvLost(notice.envs.start, fault))

    def judge(self, fault: Fault) -> float:
        self._reproduce = ""
        pause_s = super().judge(fault)
        self._cause = replace(fault, reproduce=self._reproduce)
        return pause_s

    def store_fault(self, fault: Fault) -> Fault:
        """The command that repeats it also goes in the report that the user's trainer gets."""
        fault = super().store_fault(fault)
        self._reproduce = fault.reproduce
        return fault

    def replace_on_request(self) -> None:
        if self.child and self._line:
            self.child.dismiss(self.child.attribute(_ON_REQUEST))

    async def retire(self) -> None:
        if self.child is None or self.child.direct is None:
            return
        with contextlib.suppress(OSError):  # this wakes a worker that waits for the user's thread
            self.child.direct.shutdown(socket.SHUT_RDWR)
        await super().retire()
        if self._line is None:
            self.child.direct.close()
        elif self.state == "restarting":
            if self._crashed:
                self._supervisor.regroup(self, self._crashed)
            assert self._supervisor.plan.value is not None
            self._supervisor.tell(WorkerLost(self._number, self._cause, self._supervisor.plan.value))
        self._line = self.child.direct = self._crashed = None

    async def _probe(self, child: Child[VectorWorker]) -> None:
        probe = await child.call(child.service.probe)
        timing: StepTiming | None = None
        try:
            if self._supervisor.needs_timing(probe):
                timing = await child.call(child.service.time_first)
        finally:  # an env that crashes while it is timed is not timed again
            self._supervisor.settle(probe, timing)


_ON_REQUEST = Fault("requested", "was replaced after an interrupt")
