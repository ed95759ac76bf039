"""The rollout loop for coroutine envs: each advances at its own pace, under its own deadline."""

from __future__ import annotations

import asyncio
import socket
import time
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from asyncrl.collection.inference.client import Acting
from asyncrl.collection.worker.messages import Assignment, Collected
from asyncrl.envs.actions import ActionDecoder
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.drivers.base import Collector
from asyncrl.envs.drivers.env_task import EnvTask
from asyncrl.envs.drivers.plain import begin, end_episode
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.messages import EnvRules
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import Phase
from asyncrl.process.heartbeat import INTERRUPT, Interrupted
from asyncrl.process.serve import fault_from
from asyncrl.process.system import has_descendants, run_until_readable
from asyncrl.process.timing import LONGEST_TICK_S, GiveUp, RestartBudget
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array, allocate, copy_column

_TICK_S = 0.1
_CLOSE_AFTER_FAULT_S = 0.5
#: A rebuilt env's incarnation is its worker's, with the count of its own rebuilds above these bits.
_WORKER_BITS = 32


class InFlight(Collector):
    """Envs fill private columns and copy each finished one into the slot in hand; with no slot, they wait.

    A fault in one env rebuilds that env alone. An env that blocks the loop is caught by the worker's own deadline.
    """

    def __init__(self, host: LocalEnvs, job: Assignment, first: CheckedEnv, obs: list[Array], actor: Acting) -> None:
        self._host, self._heartbeat, self._loop, self._actor = host, host.heartbeat, host.loop, actor
        self._spaces, self._rules, self._in_step = Spaces(job.spaces), job.rules, job.in_step
        self._observations, self._decode = first.observations, ActionDecoder(self._spaces)
        self._stage = allocate(job.arena.shapes, job.arena.steps, len(job.envs))
        self._obs = [np.repeat(leaf, len(job.envs), 0) for leaf in obs]
        self._state = np.zeros_like(self._stage.state)
        budget = (job.rules.max_restarts, job.rules.restart_window_s, job.rules.restart_backoff_s, "workers")
        self._lanes = [
            EnvTask(column, index, host.heartbeat, RestartBudget(*budget)) for column, index in enumerate(job.envs)
        ]
        self._lanes[0].env = first
        self._asking: list[tuple[EnvTask, asyncio.Future[Any]]] = []
        self._finished: deque[tuple[EnvTask, asyncio.Future[None]]] = deque()
        self._slot: Rollout[Array] | None = None
        self._filled = 0
        self._news = Collected(full=False)
        self._error: BaseException | None = None
        self._wake = asyncio.Event()
        self._collecting = asyncio.Event()
        self._stopping = False
        self._watch = self._loop.create_task(self._watch_deadlines())
        for lane in self._lanes:
            lane.task = self._loop.create_task(self._keep(lane))
            lane.task.add_done_callback(self._mind)

    def retune(self, rules: EnvRules) -> None:
        self._rules = rules

    def news(self) -> Collected:
        """Run until there is any. Before the first slot, "full" means that every env is built."""
        self._loop.run_until_complete(self._until_news())
        news, self._news = self._news, Collected(full=False)
        return news

    def fill(self, slot: Rollout[Array]) -> Collected:
        """Returns when the slot is full, or earlier with news of a fault; it is then called again with that slot."""
        self._collecting.set()
        if not self._news.full:  # else it filled up between the two calls
            self._slot = slot
            self._loop.call_soon(self._deliver)
            self._loop.call_soon(self._act)
        return self.news()

    def idle(self, channel: socket.socket) -> None:
        """Keep the loop turning, so that calls in flight complete and connections stay alive."""
        run_until_readable(self._loop, channel)

    def stop(self) -> None:
        """Cancel the envs' calls, and close them side by side."""
        self._stopping = True
        self._heartbeat.enter(Phase.CLOSE)
        tasks = [self._watch, *(lane.task for lane in self._lanes)]
        for task in tasks:
            task.cancel()
        self._loop.run_until_complete(asyncio.wait(tasks, timeout=_TICK_S))
        for lane in self._lanes:
            lane.overdue = None
        closing = [self._loop.create_task(self._close(lane)) for lane in self._lanes]
        self._loop.run_until_complete(asyncio.wait(closing))
        for task in closing:
            if not task.cancelled():  # as when `close` awaits a task that it has just cancelled
                task.result()

    async def _until_news(self) -> None:
        while True:
            if self._error is not None:
                self._heartbeat.enter(Phase.POLICY)
                raise self._error
            if self._heartbeat.cells[INTERRUPT]:
                raise Interrupted
            if self._news != Collected(full=False):
                return
            self._wake.clear()
            await self._wake.wait()

    async def _keep(self, lane: EnvTask) -> None:
        while True:
            try:
                if lane.env is None:
                    await self._open(lane)
                if not self._collecting.is_set():
                    if all(other.env for other in reversed(self._lanes)):
                        self._tell(full=True)
                    await self._collecting.wait()
                while True:
                    await self._play(lane)
                    lane.budget.worked()
            except BaseException as error:  # an env may raise CancelledError or SystemExit of its own
                if self._stopping or isinstance(error, GeneratorExit):
                    return None
                fault = lane.overdue or fault_from(error, lane.phase, lane.index)
            was_open, lane.overdue, lane.env = lane.env is not None, None, None
            lane.task.uncancel()
            closed = await self._close_after_fault(lane)
            if not (was_open and closed) and has_descendants():
                # Its simulator may still hold a port, and only replacing the worker is sure to end it.
                return self._tell(stuck=self._news.stuck or fault)
            lane.budget.most = self._rules.max_restarts
            verdict = lane.budget.record(time.monotonic(), fault)
            if isinstance(verdict, GiveUp) or fault.kind == "config":
                fatal = verdict.conclude(fault, f"env {lane.index}") if isinstance(verdict, GiveUp) else fault
                return self._tell(fatal=self._news.fatal or fatal)
            self._news.recovered.append(replace(fault, outcome="That env is being rebuilt; the others go on."))
            self._wake.set()
            await asyncio.sleep(verdict.after_s)
            lane.rebuilds += 1

    async def _open(self, lane: EnvTask) -> None:
        host, incarnation = self._host, lane.rebuilds << _WORKER_BITS | self._host.incarnation
        built = host.adopt(lane.index, await lane.call(Phase.BUILD, host.maker.create, lane.index))
        result = await lane.call(Phase.RESET, built.env.reset, seed=host.seed_for(lane.index, incarnation))
        env = CheckedEnv(built, lane.index, incarnation, result)
        env.require(self._spaces)
        env.accept_reset(result, self._obs, lane.column)
        env.check_values(self._obs, lane.column)
        self._state[lane.column] = 0
        lane.env = env

    async def _play(self, lane: EnvTask) -> None:
        """One column, from its first step to its delivery."""
        env, column, stage, obs, state = lane.env, lane.column, self._stage, self._obs, self._state
        assert env is not None
        begin(stage, column, state[column], env.index, env.incarnation)
        for t in range(len(stage.rewards)):
            lane.t, answer = t, self._loop.create_future()
            if not self._asking or self._in_step:
                self._loop.call_soon(self._act)
            self._asking.append((lane, answer))
            action = await answer
            reward, terminated, truncated = env.accept_step(
                await lane.call(Phase.STEP, env.env.step, action), obs, column
            )
            stage.rewards[t, column] = reward
            if terminated or truncated:
                end_episode(stage, t, column, env, terminated, obs)
                env.accept_reset(await lane.call(Phase.RESET, env.env.reset, seed=None), obs, column)
                state[column] = 0
            elif state.size:
                state[column, -1] = reward
        env.check_values(obs, column)
        for leaf, rows in zip(stage.obs, obs, strict=True):
            leaf[-1, column] = rows[column]
        delivered = self._loop.create_future()
        self._finished.append((lane, delivered))
        self._deliver()
        await delivered

    async def _close(self, lane: EnvTask) -> None:
        await lane.call(Phase.CLOSE, self._host.release(lane.index))

    async def _close_after_fault(self, lane: EnvTask) -> bool:
        """Whether it closed. An error here is a consequence of the fault, and is not reported."""
        try:
            async with asyncio.timeout(_CLOSE_AFTER_FAULT_S):
                await self._close(lane)
        except BaseException as error:
            if self._stopping or isinstance(error, GeneratorExit):
                raise
            return False
        return True

    def _mind(self, task: asyncio.Task[None]) -> None:
        """An error of our own in a lane must not end that env in silence."""
        if not task.cancelled() and task.exception():
            self._error = task.exception()
            self._wake.set()

    def _tell(self, **news: Any) -> None:
        self._news = replace(self._news, **news)
        self._wake.set()

    def _act(self) -> None:
        """Answer all the envs that have asked since the last turn of the loop, as one batch."""
        asking = self._asking
        if self._in_step:
            if self._slot is None or len(asking) + len(self._finished) < len(self._lanes):
                return
            asking.sort(key=lambda request: request[0].column)
        self._asking = []
        try:
            self._answer([request for request in asking if not request[1].done()])
        except BaseException as error:
            self._error = error
            self._wake.set()

    def _answer(self, asking: list[tuple[EnvTask, asyncio.Future[Any]]]) -> None:
        while True:
            columns = np.array([lane.column for lane, _ in asking], int)
            obs = [leaf[columns] for leaf in self._obs]
            if not (problem := self._observations.first_non_finite(obs)):
                break
            lane, answer = asking.pop(problem[0])
            assert lane.env is not None
            answer.set_exception(lane.env.bad_data(problem[1]))
        if not asking:
            return
        stage, at = self._stage, (np.array([lane.t for lane, _ in asking]), columns)
        self._heartbeat.enter(Phase.POLICY)
        state, indices = self._state[columns], columns + self._lanes[0].index
        raw, stage.behaviour[at], self._state[columns], stage.versions[at] = self._actor.act(obs, state, indices)
        self._heartbeat.enter(Phase.LOOP)
        stage.actions[at] = raw
        for leaf, rows in zip(stage.obs, obs, strict=True):
            leaf[at] = rows
        for (_, answer), action in zip(asking, self._decode(raw), strict=True):
            answer.set_result(action)

    def _deliver(self) -> None:
        if self._in_step and len(self._finished) < len(self._lanes):  # every env gives exactly one column
            self._loop.call_soon(self._act)
            return
        while self._finished and self._slot is not None:
            lane, delivered = self._finished.popleft()
            copy_column(self._stage, lane.column, self._slot, lane.column if self._in_step else self._filled)
            if not delivered.done():
                delivered.set_result(None)
            self._filled += 1
            if self._filled == len(self._lanes):
                self._slot, self._filled = None, 0
                self._tell(full=True)

    async def _watch_deadlines(self) -> None:
        """One task samples every env, so that a step costs no timer."""
        last = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_S)
            now = time.monotonic()
            elapsed_s, last = min(now - last, LONGEST_TICK_S), now
            self._heartbeat.enter(Phase.LOOP)
            for lane in self._lanes:
                if warning := lane.watch(elapsed_s, self._rules):
                    self._news.warnings.append(warning)
                if lane.stuck:
                    self._tell(stuck=lane.overdue)
            self._wake.set()
