"""One coroutine env's calls, and their deadlines."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from dataclasses import dataclass, field
from types import CoroutineType
from typing import Any

from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.messages import EnvRules, EnvWarning
from asyncrl.errors import Fault, Phase
from asyncrl.errors.frames import describe_dump, dump_coroutine
from asyncrl.process.heartbeat import Heartbeat, Reading
from asyncrl.process.timing import LONGEST_TICK_S

TICK_S = 0.1
_CANCEL_S = 2.0


@dataclass(slots=True, eq=False)
class EnvTask:
    """The task that plays one env, and builds it again after a fault."""

    position: int
    index: int
    heartbeat: Heartbeat
    env: CheckedEnv | None = None
    #: The call in hand, and which step of its episode that is.
    phase: Phase = Phase.RESET
    step: int = 0
    #: Of a step that is not committed yet.
    reward: float | None = None
    #: The deadline that it missed, and whether it then ignored the cancellation.
    overdue: Fault | None = None
    stuck: bool = False
    #: It has been given an action, and has not woken yet.
    has_action: bool = False
    action: asyncio.Future[Any] = field(init=False)
    running: asyncio.Task[None] = field(init=False)
    _awaiting: object = None
    _waited_s: float | None = None

    @property
    def indices(self) -> range:
        return range(self.index, self.index + 1)

    def reading(self) -> Reading:
        return Reading(self.phase, self.index, self.step if self.phase == Phase.STEP else None, 0)

    async def call(self, phase: Phase, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.phase, self._waited_s = phase, None
        self.heartbeat.enter(phase, self.index, self.step)
        result = function(*args, **kwargs)
        if isinstance(result, CoroutineType) or inspect.isawaitable(result):
            self._awaiting = result
            try:
                result = await _NamedCall(result, self.heartbeat, (phase, self.index, self.step))
            finally:
                self._awaiting = None
        if self.overdue:  # it swallowed the cancellation
            raise TimeoutError
        return result

    @property
    def is_between_calls(self) -> bool:
        return self._awaiting is None

    async def call_beside(self, function: Callable[..., Any], *args: Any) -> Any:
        """A call from another task, while this one waits. The caller holds its deadline."""
        self.heartbeat.enter(Phase.CALL, self.index)
        result = function(*args)
        return (
            await _NamedCall(result, self.heartbeat, (Phase.CALL, self.index, 0))
            if inspect.isawaitable(result)
            else result
        )

    def watch(self, elapsed_s: float, rules: EnvRules) -> Fault | None:
        """Count time against the call in hand, from the first look that finds it. Returns a warning when one is due."""
        if self._awaiting is None or self._waited_s is None:
            self._waited_s = 0.0
            return None
        deadline = rules.deadline(self.phase)
        before, self._waited_s = self._waited_s, self._waited_s + elapsed_s
        if self.overdue:
            self.stuck = self._waited_s > deadline.seconds + _CANCEL_S
        elif self._waited_s >= deadline.seconds:
            self.overdue = self._hang(*deadline.missed())
            self.running.cancel()
        elif before < deadline.warn_s <= self._waited_s:
            return self._hang(*deadline.nearing())
        return None

    def _hang(self, action: str, advice: str) -> Fault:
        where, stack = describe_dump(dump_coroutine(self._awaiting))
        return self.reading().locate(Fault("hang", action, where=where, traceback=stack, advice=advice))


async def watch_deadlines(
    tasks: Collection[EnvTask],
    heartbeat: Heartbeat,
    rules: Callable[[], EnvRules],
    notify: Callable[[EnvWarning], None],
    after_look: Callable[[tuple[EnvTask, Fault] | None], None],
) -> None:
    """One task samples every env, so that a step costs no timer. `after_look` gets one that cannot be cancelled."""
    last = time.monotonic()
    while True:
        await asyncio.sleep(TICK_S)
        now = time.monotonic()
        elapsed_s, last = min(now - last, LONGEST_TICK_S), now
        heartbeat.enter(Phase.LOOP)
        current = rules()
        for task in tasks:
            if warning := task.watch(elapsed_s, current):
                notify(EnvWarning(warning))
        after_look(next(((task, task.overdue) for task in tasks if task.stuck and task.overdue), None))


def cancel_and_close(
    loop: asyncio.AbstractEventLoop,
    running: Collection[asyncio.Task[None]],
    tasks: Iterable[EnvTask],
    close: Callable[[EnvTask], Coroutine[Any, Any, None]],
) -> None:
    """Cancel all that is `running`, and close the envs side by side."""
    for each in running:
        each.cancel()
    loop.run_until_complete(asyncio.wait(running, timeout=TICK_S))
    closing = []
    for task in tasks:
        task.overdue = None
        closing.append(loop.create_task(close(task)))
    loop.run_until_complete(asyncio.wait(closing))
    for each in closing:
        if not each.cancelled():  # as when `close` awaits a task that it has just cancelled
            each.result()


class _NamedCall:
    """Awaits an env's call and names that env on the heartbeat each time it resumes, in case it then hangs."""

    __slots__ = ("_doing", "_heartbeat", "_steps")

    def __init__(self, call: Awaitable[Any], heartbeat: Heartbeat, doing: tuple[Phase, int, int]) -> None:
        self._steps, self._heartbeat, self._doing = call.__await__(), heartbeat, doing

    def __await__(self) -> Any:
        return self

    def __next__(self) -> Any:
        self._heartbeat.enter(*self._doing)
        return next(self._steps)

    def throw(self, *error: Any) -> Any:
        self._heartbeat.enter(*self._doing)
        return self._steps.throw(*error)
