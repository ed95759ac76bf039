"""One coroutine env's calls, and their deadlines."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from types import CoroutineType
from typing import Any

from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.messages import EnvRules
from asyncrl.errors import Fault, Phase
from asyncrl.errors.frames import describe_dump, dump_coroutine
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.process.timing import Deadline, RestartBudget

_CANCEL_S = 2.0
_SETTINGS = {Phase.BUILD: "start_timeout_s", Phase.RESET: "reset_timeout_s"}


@dataclass(slots=True)
class EnvTask:
    """One env's place in a worker. `overdue` is its missed deadline; `stuck` means it then ignored the cancellation."""

    column: int
    index: int
    heartbeat: Heartbeat
    budget: RestartBudget
    env: CheckedEnv | None = None
    rebuilds: int = 0
    t: int = 0
    phase: Phase = Phase.RESET
    overdue: Fault | None = None
    stuck: bool = False
    task: asyncio.Task[None] = field(init=False)
    _awaiting: object = None
    _waited_s: float | None = None

    async def call(self, phase: Phase, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.phase, self._waited_s = phase, None
        self.heartbeat.enter(phase, self.index)
        result = function(*args, **kwargs)
        if isinstance(result, CoroutineType) or inspect.isawaitable(result):
            self._awaiting = result
            try:
                result = await _Stamped(result, self.heartbeat, phase, self.index)
            finally:
                self._awaiting = None
        if self.overdue:  # it swallowed the cancellation
            raise TimeoutError
        return result

    def watch(self, elapsed_s: float, rules: EnvRules) -> Fault | None:
        """Count time against the call in hand, from the first look that finds it. Returns a warning when one is due."""
        if self._awaiting is None or self._waited_s is None:
            self._waited_s = 0.0
            return None
        setting = _SETTINGS.get(self.phase, "step_timeout_s")
        deadline = Deadline(getattr(rules, setting), f"workers.{setting}")
        before, self._waited_s = self._waited_s, self._waited_s + elapsed_s
        if self.overdue:
            self.stuck = self._waited_s > deadline.seconds + _CANCEL_S
        elif self._waited_s >= deadline.seconds:
            self.overdue = self._hang(*deadline.missed())
            self.task.cancel()
        elif before < deadline.warn_s <= self._waited_s:
            return self._hang(*deadline.nearing())
        return None

    def _hang(self, action: str, advice: str) -> Fault:
        where, stack = describe_dump(dump_coroutine(self._awaiting))
        return Fault("hang", action, phase=self.phase, env=self.index, where=where, traceback=stack, advice=advice)


class _Stamped:
    """Awaits an env's call and names that env on the heartbeat each time it resumes, in case it then hangs."""

    __slots__ = ("_env", "_heartbeat", "_phase", "_steps")

    def __init__(self, call: Awaitable[Any], heartbeat: Heartbeat, phase: Phase, env: int) -> None:
        self._steps, self._heartbeat, self._phase, self._env = call.__await__(), heartbeat, phase, env

    def __await__(self) -> Any:
        return self

    def __next__(self) -> Any:
        self._heartbeat.enter(self._phase, self._env)
        return next(self._steps)

    def throw(self, *error: Any) -> Any:
        self._heartbeat.enter(self._phase, self._env)
        return self._steps.throw(*error)
