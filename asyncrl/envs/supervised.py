"""Processes that hold envs, as the supervisor sees them. None of this needs a run, a learner or torch."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from asyncrl.context import Context
from asyncrl.envs.health import EnvHealth, WorkerLife, pause_before_retry
from asyncrl.envs.journal import Journal
from asyncrl.envs.messages import EnvCall, EnvFailed, EnvRules, EnvWarning
from asyncrl.errors import Fault, Phase, RunFailed
from asyncrl.process.child import TICK_S, Child, ChildFault
from asyncrl.process.heartbeat import ENVS_ALIVE
from asyncrl.process.timing import Deadline, EnvRestarts, GiveUp
from asyncrl.recipe import EnvRecipe
from asyncrl.rollout.data import Array
from asyncrl.seeds import Seeds
from asyncrl.supervision import RunProcess

if TYPE_CHECKING:
    from asyncrl.envs.local import EnvService

#: How long a child may stay in a call that it was asked to drop, before it is killed with its envs unclosed.
_GRACE_S = 2.0


class EnvProcess[S: EnvService](RunProcess[S]):
    """A child that holds envs: its deadlines are the env's, and its envs are closed before it is ended."""

    def __init__(self, context: Context, name: str, service: str) -> None:
        super().__init__(context, name, service)
        self._limits: defaultdict[str, EnvRestarts] = defaultdict(EnvRestarts)

    @property
    def recipe(self) -> EnvRecipe:
        return self.context.recipe

    @property
    def rules(self) -> EnvRules:
        return EnvRules(*(getattr(self.context.config.workers, rule.name) for rule in fields(EnvRules)))

    @property
    def known_calls(self) -> Iterable[EnvCall]:
        """Calls whose arguments the journal may have had no room for."""
        return ()

    @property
    def envs_alive(self) -> int:
        child = self.child
        return child.heartbeat.cells[ENVS_ALIVE] if child and child in self.context.children.live else 0

    def deadline(self, phase: Phase) -> Deadline:
        return super().deadline(phase) if phase in (Phase.BOOT, Phase.MODEL) else self.rules.deadline(phase)

    async def load(self, child: Child[S], seeds: Seeds) -> None:
        await child.call(child.service.load, self.recipe, seeds)

    def store_fault(self, fault: Fault) -> Fault:
        """Store what led to a fault in an env's call. After a crash or a hang, that is still in shared memory."""
        memory = self.child.heartbeat.journal_memory if self.child else None
        if not fault.journal and not fault.reproduce and memory and fault.phase is not None and fault.phase.in_env:
            with contextlib.suppress(Exception):  # a crash may have scribbled on it
                fault = replace(fault, journal=Journal(memory).recording(fault.env, self.known_calls))
        return replace(self.context, recipe=self.recipe).store_fault(fault)

    def count_restart(self, fault: Fault, who: str) -> None:
        """Raise RunFailed if `workers.max_restarts` allows no more for `who`."""
        workers = self.context.config.workers
        verdict = self._limits[who].record(time.monotonic(), fault, workers.max_restarts, workers.restart_window_s)
        if verdict:
            raise RunFailed(self.explain(verdict.conclude(fault, who)))
        self.restarts += 1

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
                self.context.events.fault(
                    replace(self.store_fault(error.fault), outcome="Its process was ended all the same.")
                )
            if not closing.cancelled():
                await child.let_exit()
        await super().retire()


class EnvGroup[S: EnvService](EnvProcess[S]):
    """A child whose `envs` are kept going for as long as `health` sees no bug in them.

    The child rebuilds an env that raises, and sends a notice. This replaces the child when it dies, hangs or asks.
    Await its calls through `child.during`, so that a verdict on a notice can interrupt them.
    """

    def __init__(self, context: Context, name: str, service: str, envs: range, health: EnvHealth) -> None:
        super().__init__(context, name, service)
        self.envs, self.health = envs, health
        #: Whether each env has `workers.max_restarts` to itself, as coroutine envs do.
        self.limit_each_env = False
        self._inherited_steps = health.steps.copy()
        self._verdict: RunFailed | None = None
        self._started_at, self._inherited_episodes = 0.0, 0
        #: Set when a process is lost in an env's call, for whoever decides whether to share out its envs.
        self._crashed: WorkerLife | None = None

    async def load(self, child: Child[S], seeds: Seeds) -> None:
        self._inherited_steps = self.health.steps.copy()
        await super().load(child, seeds)

    def on_notice(self, notice: EnvFailed | EnvWarning) -> None:
        assert self.child is not None
        fault = self.child.attribute(notice.fault)
        if isinstance(notice, EnvWarning):
            self.context.events.warning(fault)
        elif self._verdict is None:
            steps = int(self._inherited_steps[notice.envs.start]) + notice.steps
            outcome = "That env is being rebuilt." if len(notice.envs) == 1 else "Its vector env is being rebuilt."
            who = f"env {notice.envs.start}" if self.limit_each_env else self.name
            try:
                self._record(replace(fault, outcome=outcome), who, notice.envs, steps)
            except RunFailed as verdict:
                self._verdict = verdict
                self.child.dismiss(fault)

    def judge(self, fault: Fault) -> float:
        if self._verdict:
            raise self._verdict
        self.refuse_hopeless(fault)
        playing = self.envs_alive if self.state != "starting" else 0
        if fault.kind != "requested":
            between_episodes = fault.env is not None and fault.phase == Phase.RESET
            cut = max(0, playing - between_episodes)
            self._record(replace(fault, outcome="It is being replaced.", episodes_cut=cut), self.name, self.envs)
        elif fault.detail:
            self.context.events.warning(replace(fault, episodes_cut=playing))
        self._end_life(fault)
        return pause_before_retry(self.health.failures_in_a_row(self.envs), self.rules.restart_backoff_s)

    def check_memory(self) -> None:
        limit = self.context.config.workers.max_memory_mb
        if self.child and limit and (self.memory_mb or 0) > limit and self.state in ("waiting", "collecting"):
            action, detail = f"went over the limit of {limit:g} MB", f"it holds {self.memory_mb:.0f} MB"
            advice = "Look for a leak in the env, or raise workers.max_memory_mb."
            self.child.dismiss(self.child.attribute(Fault("memory", action, detail, advice=advice)))

    def _begin_life(self) -> None:
        """Call it when the process is ready to step."""
        self._started_at, self._inherited_episodes = time.monotonic(), self._total(self.health.episodes)

    def _end_life(self, fault: Fault) -> None:
        started_at, self._started_at = self._started_at, 0.0
        if fault.kind in ("crash", "hang") and fault.phase is not None and fault.phase.in_env:
            culprit = fault.env if fault.env is not None and self.health.keeps_failing(fault.env) else None
            steps = self._total(self.health.steps) - self._total(self._inherited_steps)
            episodes = self._total(self.health.episodes) - self._inherited_episodes
            if started_at or culprit is not None:
                self._crashed = WorkerLife(len(self.envs), steps, episodes, time.monotonic() - started_at, culprit)

    def _total(self, by_env: Array) -> int:
        return int(by_env[self.envs.start : self.envs.stop].sum())

    def _record(self, fault: Fault, who: str, envs: range, steps: int | None = None) -> None:
        now, events = time.monotonic(), self.context.events
        known_down = self.health.is_down(now, envs.start)
        fault = replace(fault, journal=None) if known_down else self.store_fault(fault)
        bug: GiveUp | None = self.health.record(now, fault, envs, steps)
        if bug:
            raise RunFailed(self.explain(bug.conclude(fault, who if fault.env is None else f"env {fault.env}")))
        self.count_restart(fault, who)
        events.fault(fault, restarted=True, expected=known_down)
        if warning := self.health.take_warning(fault):
            events.warning(warning)
