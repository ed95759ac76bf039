"""A child that holds envs, as the supervisor sees it."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Any

from asyncrl.context import Context
from asyncrl.errors import Phase
from asyncrl.process.child import TICK_S, ChildFault
from asyncrl.process.heartbeat import ENVS_ALIVE
from asyncrl.process.timing import Deadline, RestartBudget
from asyncrl.supervision import ModelProcess

_LONGEST_CLOSE_S = 10.0
#: How long a child may stay in a call that it was asked to drop, before it is killed with its envs unclosed.
_GRACE_S = 2.0


class SupervisedEnvs(ModelProcess[Any]):
    """A handle whose child holds envs."""

    def __init__(self, context: Context, name: str, service: str) -> None:
        workers = context.config.workers
        super().__init__(context, name, service)
        self.budget = RestartBudget(self.most_restarts, workers.restart_window_s, workers.restart_backoff_s, "workers")

    @property
    def most_restarts(self) -> int:
        most = self.context.config.workers.max_restarts
        return 10 if most is None else most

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
        return self.child.heartbeat.cells[ENVS_ALIVE] if self.child in self.context.children.live and self.child else 0

    async def retire(self) -> None:
        """Let the envs close first, if they can: a kill alone may leave a licence or a session taken."""
        child = self.child
        if child is not None and self.envs_alive and not child.lost.done():
            child.interrupt()
            closing = child.call(child.service.close)
            try:
                while not closing.done() and (
                    child.timer.still_s < _GRACE_S or child.heartbeat.read().phase == Phase.CLOSE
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
