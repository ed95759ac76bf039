"""A child that is kept alive: when it fails, the fault is judged and another process takes over."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from asyncrl.errors import Fault, Phase
from asyncrl.process.child import Child, ChildFault, Role
from asyncrl.process.children import Children
from asyncrl.process.heartbeat import ENVS_ALIVE, Reading
from asyncrl.process.timing import Deadline
from asyncrl.telemetry.status import ProcessStatus, Stack

_MEMORY_TICK_S = 1.0


class ChildStatus(NamedTuple):
    """What a child is doing at one moment. There is no `reading` while it has no process."""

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


class Supervised[S = Any](ABC):
    """The supervisor's handle on one role, such as "worker 3". `S` is the service that its process runs."""

    def __init__(self, children: Children, name: str, service: str, on_slow: Callable[[Fault], None]) -> None:
        self._children, self.name = children, name
        self._role = Role(name, service, self.deadline, on_slow, self.on_notice)
        self.child: Child[S] | None = None
        self.state = "starting"
        self.incarnation = 0
        self.restarts = 0
        self.memory_mb: float | None = None

    @abstractmethod
    async def work(self, child: Child[S]) -> None:
        """Use a fresh child for as long as it lasts."""

    @abstractmethod
    def deadline(self, phase: Phase) -> Deadline: ...

    @abstractmethod
    def judge(self, fault: Fault) -> float:
        """Report the fault that ended `work` and return the pause before a replacement, or raise RunFailed."""

    def on_notice(self, notice: Any) -> None:
        """Called with whatever the child sends through `notify`."""
        raise NotImplementedError

    async def supervise(self) -> None:
        while True:
            self.state = "starting"
            self.child = child = await self._children.spawn(self._role)
            try:
                await self.work(child)
                pause_s = 0.0
            except ChildFault as error:
                pause_s = self.judge(error.fault)
            self.state = "restarting"
            await self.retire()
            await asyncio.sleep(pause_s)
            self.incarnation += 1

    async def retire(self) -> None:
        """End the child, and all that it started."""
        if self.child is not None:
            await self._children.reap(self.child)

    def child_status(self) -> ChildStatus:
        if (child := self.child) is None or child.lost.done():
            return ChildStatus(self.name, self.state)
        alive = child.heartbeat.cells[ENVS_ALIVE]
        return ChildStatus(
            self.name, self.state, child.heartbeat.read(), child.timer.still_s, self.incarnation > 0, alive
        )

    def status(self) -> ProcessStatus:
        pid = self.child.pid if self.child else None
        return {"pid": pid, "state": self.state, "restarts": self.restarts, "memory_mb": self.memory_mb}

    async def stack(self) -> Stack:
        """Where the child is now."""
        child, pid, phase = self.child, None, ""
        where, stack = "", "It has no process at the moment."
        if child is not None and not child.lost.done():
            pid, phase = child.pid, child.heartbeat.read().phase.label
            where, stack = await child.locate()
        return {"who": self.name, "pid": pid, "state": self.state, "phase": phase, "where": where, "stack": stack}

    def check_memory(self) -> None:  # noqa: B027
        """Called with each new `memory_mb`."""


async def watch_memory(children: Children, handles: Callable[[], Sequence[Supervised]]) -> None:
    while True:
        await asyncio.sleep(_MEMORY_TICK_S)
        sizes = await children.memory_mb()
        for handle in handles():
            handle.memory_mb = round(sizes[handle.child], 1) if handle.child and handle.child in sizes else None
            handle.check_memory()
