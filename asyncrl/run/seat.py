"""A place in the run that is kept filled: when its child fails, the fault is reported and another takes over."""

from __future__ import annotations

import asyncio
import math
import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

from asyncrl.errors import Fault, Phase, RunFailed
from asyncrl.process.child import TICK_S, Child, ChildFault, Role
from asyncrl.process.pulse import ENVS_ALIVE, Reading
from asyncrl.process.timing import Deadline, GiveUp, RestartBudget
from asyncrl.run.context import Context

_LEAST_BOOT_S = 120.0
_LONGEST_CLOSE_S = 10.0
#: How long a child may stay in a call that it was asked to drop, before it is killed with its envs unclosed.
_GRACE_S = 2.0


class Glance(NamedTuple):
    """What a seat is doing at one moment. There is no `reading` while it has no process."""

    name: str
    state: str
    reading: Reading | None = None
    still_s: float = 0.0
    replacement: bool = False
    envs_alive: int = 0

    @property
    def doing(self) -> str:
        if self.reading is None:
            return f"{self.name} is {self.state}"
        again = " (restarted)" if self.replacement and self.state == "starting" else ""
        since = f" for {self.still_s:.0f} s" if self.still_s >= 2 else ""
        return f"{self.name}{again} is in {self.reading.phase.label}{since}"


class Seat(ABC):
    def __init__(self, context: Context, name: str, service: str, budget: RestartBudget | None = None) -> None:
        self.context, self.name = context, name
        self.budget = budget or RestartBudget(context.config.learner.max_restarts, math.inf, 1.0, "learner")
        self._role = Role(name, service, self.deadline, context.events.warning)
        self.child: Child | None = None
        self.state = "starting"
        self.incarnation = 0
        self.restarts = 0
        self.memory_mb: float | None = None

    @abstractmethod
    async def work(self, child: Child) -> None:
        """Use a fresh child for as long as it lasts."""

    @property
    def most_restarts(self) -> int:
        return self.context.config.learner.max_restarts

    def deadline(self, phase: Phase) -> Deadline:
        config = self.context.config
        if phase == Phase.BOOT:  # our own imports, which a short deadline for the env is not meant to cut
            return Deadline(max(config.workers.start_timeout_s, _LEAST_BOOT_S), "workers.start_timeout_s")
        return Deadline(config.learner.timeout_s, "learner.timeout_s")

    async def keep(self) -> None:
        while True:
            self.state = "starting"
            self.child = child = await self.context.nursery.spawn(self._role)
            try:
                await self.work(child)
                pause_s = 0.0
            except ChildFault as error:
                pause_s = self._judge(error.fault)
            self.state = "restarting"
            await self.retire()
            await asyncio.sleep(pause_s)
            self.incarnation += 1

    async def retire(self) -> None:
        """End the child, and all that it started."""
        if self.child is not None:
            await self.context.nursery.reap(self.child)

    def glance(self) -> Glance:
        if (child := self.child) is None or child.lost.done():
            return Glance(self.name, self.state)
        alive = child.pulse.cells[ENVS_ALIVE]
        return Glance(self.name, self.state, child.pulse.read(), child.timer.still_s, self.incarnation > 0, alive)

    def status(self) -> dict[str, Any]:
        pid = self.child.pid if self.child else None
        return {"pid": pid, "state": self.state, "restarts": self.restarts, "memory_mb": self.memory_mb}

    def check_memory(self) -> None:  # noqa: B027
        """Called with each new `memory_mb`."""

    def explain(self, fault: Fault) -> Fault:
        """Add what this seat knows to the fault that ends the run."""
        return fault

    def _judge(self, fault: Fault) -> float:
        """Report a fault and return the pause before a replacement, or end the run."""
        if fault.kind == "config":
            raise RunFailed(fault)
        if fault.kind == "exception" and fault.phase in (Phase.MODEL, Phase.POLICY, Phase.UPDATE, Phase.SAVE):
            raise RunFailed(model_error(fault))
        if fault.kind == "requested":
            return 0.0
        self.budget.most = self.most_restarts
        verdict = self.budget.record(time.monotonic(), fault)
        if isinstance(verdict, GiveUp):
            raise RunFailed(self.explain(verdict.conclude(fault, self.name)))
        self.restarts += 1
        self.context.events.fault(replace(fault, outcome="It is being replaced."), restarted=True)
        return verdict.after_s


class EnvSeat(Seat):
    """A seat whose child holds envs."""

    def __init__(self, context: Context, name: str, service: str) -> None:
        workers = context.config.workers
        budget = RestartBudget(workers.max_restarts, workers.restart_window_s, workers.restart_backoff_s, "workers")
        super().__init__(context, name, service, budget)

    @property
    def most_restarts(self) -> int:
        return self.context.config.workers.max_restarts

    def deadline(self, phase: Phase) -> Deadline:
        workers = self.context.config.workers
        if phase in (Phase.BOOT, Phase.MODEL):
            return super().deadline(phase)
        if phase == Phase.BUILD:
            return Deadline(workers.start_timeout_s, "workers.start_timeout_s")
        if phase == Phase.RESET:
            return Deadline(workers.reset_timeout_s, "workers.reset_timeout_s")
        if phase == Phase.CLOSE:
            return Deadline(min(workers.step_timeout_s, _LONGEST_CLOSE_S), None)
        return Deadline(workers.step_timeout_s, "workers.step_timeout_s")

    @property
    def envs_alive(self) -> int:
        return self.child.pulse.cells[ENVS_ALIVE] if self.child in self.context.nursery.children and self.child else 0

    async def retire(self) -> None:
        """Let the envs close first, if they can: a kill alone may leave a licence or a session taken."""
        child = self.child
        if child is not None and self.envs_alive and not child.lost.done():
            child.interrupt()
            closing = child.call("close")
            try:
                while not closing.done() and (
                    child.timer.still_s < _GRACE_S or child.pulse.read().phase == Phase.CLOSE
                ):
                    await asyncio.wait([closing], timeout=TICK_S)
            finally:
                closing.cancel()
            error = None if closing.cancelled() else closing.exception()
            if isinstance(error, ChildFault) and error.fault.phase == Phase.CLOSE:
                self.context.events.fault(replace(error.fault, outcome="Its process was ended all the same."))
            if not closing.cancelled():
                await child.let_exit()
        await super().retire()


def model_error(fault: Fault) -> Fault:
    out_of_memory = "out of memory" in fault.detail.lower() or "MemoryError" in fault.detail
    advice = "Lower algo.minibatch_size, algo.rollout_steps or env.count." if out_of_memory else ""
    return replace(fault, outcome="The run ended, because a restart would meet the same error.", advice=advice)
