"""The loop for coroutine envs: each advances at its own pace, under its own deadline."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from asyncrl.envs.calls import make_call, packed
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.drivers.base import Driver
from asyncrl.envs.drivers.env_task import TICK_S, EnvTask, cancel_and_close, watch_deadlines
from asyncrl.envs.messages import Answers, EnvCall
from asyncrl.envs.recovery import NOT_AN_ENVS_FAULT
from asyncrl.envs.simulators import CANNOT_TELL
from asyncrl.errors import Fault, NeedsFreshProcess, Phase
from asyncrl.process.heartbeat import INTERRUPT, Interrupted
from asyncrl.process.serve import fault_from
from asyncrl.process.system import run_until_readable
from asyncrl.rollout.data import Array


class CoroutineDriver(Driver):
    """Each env has a task that asks for an action, awaits its step, and asks again.

    Once in each turn of the event loop, `_serve` deals with all that have asked, as one batch. An env that blocks
    the loop is caught by the worker's own deadline.
    """

    def start(self, first: tuple[CheckedEnv, list[Array]] | None) -> None:
        self._loop = self._local.loop
        self._tasks = [EnvTask(position, index, self._heartbeat) for position, index in enumerate(self._indices)]
        self._asking: list[EnvTask] = []
        #: Those that have asked, and wait for their full column to be handed in or, in lockstep, for the others.
        self._full: list[EnvTask] = []
        self._ready: list[EnvTask] = []
        self._untried = set(self._indices[bool(first) :])
        self._error: BaseException | None = None
        self._wake, self._collecting = asyncio.Event(), asyncio.Event()
        self._stopping = self._holding = False
        if first:
            self._take(self._tasks[0], *first)
        watching = watch_deadlines(self._tasks, self._heartbeat, lambda: self.rules, self._notify, self._after_look)
        self._watch = self._loop.create_task(watching)
        for task in self._tasks:
            task.running = self._loop.create_task(self._play_and_rebuild(task))
            task.running.add_done_callback(self._pass_on_error)

    def build(self, *, until_all_are_up: bool) -> None:
        self._run_until(lambda: bool(self._up.all()) if until_all_are_up else not self._untried)

    def fill(self) -> None:
        self._collecting.set()
        self._loop.call_soon(self._serve)
        self._run_until(lambda: not self._writer.room)

    def idle(self, channel: socket.socket) -> None:
        """Keep the loop turning, so that calls in flight complete and connections stay alive."""
        run_until_readable(self._loop, channel)

    def stop(self) -> None:
        self._stopping = True
        self._heartbeat.enter(Phase.CLOSE)
        cancel_and_close(self._loop, [self._watch, *(task.running for task in self._tasks)], self._tasks, self._close)

    def _call_each(self, call: EnvCall) -> Answers:
        """No env gets another action until all are between steps, or down, and the call has been made on them."""

        async def answer(task: EnvTask, env: CheckedEnv) -> None:
            self._note_call(env.indices, call)
            deadline = self.rules.deadline(Phase.CALL)
            try:
                async with asyncio.timeout(deadline.seconds) as timeout:
                    answers[task.index] = packed(await task.call_beside(make_call, call, env.env))
            except Exception as error:
                action, advice = deadline.missed()
                fault = Fault("hang", action, advice=advice) if timeout.expired() else fault_from(error)
                answers[task.index] = replace(fault, phase=Phase.CALL, env=task.index)

        answers: Answers = {}
        self._holding = True
        try:
            self._run_until(lambda: all(task.is_between_calls and not task.has_action for task in self._tasks))
            calls = [self._loop.create_task(answer(task, task.env)) for task in self._tasks if task.env]
            if calls:
                self._loop.run_until_complete(asyncio.wait(calls))
        finally:
            self._holding = False
            if self._attached:
                self._loop.call_soon(self._serve)
        return answers

    def _run_until(self, done: Callable[[], bool]) -> None:
        async def wait() -> None:
            while self._error is None and not self._heartbeat.cells[INTERRUPT] and not done():
                self._wake.clear()
                await self._wake.wait()

        self._loop.run_until_complete(wait())
        if self._error is not None:
            self._heartbeat.enter(Phase.POLICY)
            raise self._error
        if self._heartbeat.cells[INTERRUPT]:
            raise Interrupted

    async def _play_and_rebuild(self, task: EnvTask) -> None:
        """Play one env for ever, and build it again whenever it fails."""
        while True:
            try:
                if task.env is None:
                    await self._open_task(task)
                await self._collecting.wait()
                await self._play(task)
            except BaseException as error:  # an env may raise CancelledError or SystemExit of its own
                if self._stopping or self._error or isinstance(error, GeneratorExit):
                    return
                if isinstance(error, NOT_AN_ENVS_FAULT):
                    raise
                self._report_task(task, task.overdue or fault_from(error, task.reading()))
                was_open, task.overdue, task.env = task.env is not None, None, None
                task.running.uncancel()
                closed = await self._close_after_fault(task)
                # Envs are built side by side, so nothing but a clean `close` shows that its simulator is gone.
                if not (was_open and closed) and self._local.simulators.any():
                    raise NeedsFreshProcess(CANNOT_TELL) from None
                pause_s = self._recovery.schedule(task.indices, error)
            self._tried(task)
            await asyncio.sleep(pause_s)
            while self._holding:  # an env that is built now would miss the call in hand
                await asyncio.sleep(TICK_S)

    async def _open_task(self, task: EnvTask) -> None:
        self._take(task, *await self._local.open_through(task.call, task.index))
        self._recovery.down.pop(task.indices, None)
        self._tried(task)

    def _take(self, task: EnvTask, env: CheckedEnv, first_obs: list[Array]) -> None:
        self._adopt(env, first_obs)
        task.env = env

    def _tried(self, task: EnvTask) -> None:
        self._untried.discard(task.index)
        if not self._attached:
            self._wake.set()

    async def _play(self, task: EnvTask) -> None:
        env, position, obs, writer = task.env, task.position, self.obs, self._writer
        assert env is not None
        task.reward = None
        while True:
            action = await self._ask(task)
            task.has_action = False
            task.step = env.steps + 1
            result = await task.call(Phase.STEP, env.env.step, action)
            task.reward, terminated, truncated = outcome = env.accept_step(result, obs, position)
            if self._hindsight:
                env.check_values(obs, position)
                row = await self._hindsight.relabel(task.call, env.env, position, obs, outcome, env.info)
                writer.note_hindsight(position, row)
            if terminated or truncated:
                env.check_values(obs, position)
                writer.end_episode(position, terminated, *env.outcome())
                writer.commit(slice(position, position + 1), [task.reward])
                task.reward = None
                self._journal.mark(env.index, env.innermost)
                env.accept_reset(await task.call(Phase.RESET, env.env.reset, seed=None), obs, position)
                env.check_values(obs, position)
                writer.start_episode(position)

    def _ask(self, task: EnvTask) -> asyncio.Future[Any]:
        """For the env's next action."""
        task.action = self._loop.create_future()
        if not self._asking:
            self._loop.call_soon(self._serve)
        self._asking.append(task)
        return task.action

    def _serve(self) -> None:
        """Commit the steps of the envs that have asked, hand in full columns, and give out actions."""
        asking, self._asking = [task for task in self._asking if not task.action.done()], []
        try:
            asking = self._commit(asking)
            rows, length = self._writer.rows().tolist(), self._writer.length
            for task in asking:
                (self._full if rows[task.position] == length else self._ready).append(task)
            if self._holding:
                self._wake.set()
                return
            if self._lockstep:
                if not self._writer.room or len(self._ready) + len(self._full) < len(self._tasks):
                    return
                for waiting in (self._ready, self._full):
                    waiting.sort(key=lambda task: task.position)
            if self._full and self._writer.room and not (self._lockstep and self._ready):
                self._hand_in()
            if self._ready and self._writer.room:  # without a slot, the run may have no use for more steps
                self._give_actions()
        except BaseException as error:
            self._fail_worker(error)

    def _commit(self, asking: list[EnvTask]) -> list[EnvTask]:
        """Returns those whose observation was sound. The others get an exception in place of their action."""
        stepped = [task for task in asking if task.reward is not None]
        while stepped:
            positions = np.array([task.position for task in stepped])
            if not (problem := self._observations.first_non_finite([leaf[positions] for leaf in self.obs])):
                self._writer.commit(positions, np.array([task.reward for task in stepped]))
                break
            asking.remove(task := stepped.pop(problem[0]))
            assert task.env is not None
            task.action.set_exception(task.env.bad_data(problem[1]))
        return asking

    def _hand_in(self) -> None:
        moved = len(self._writer.hand_in(np.array([task.position for task in self._full])))
        self._ready += self._full[:moved]
        del self._full[:moved]
        if not self._writer.room:
            self._wake.set()

    def _give_actions(self) -> None:
        ready, self._ready = self._ready, []
        self._heartbeat.enter(Phase.POLICY)
        actions = self._actions_for(ready)
        self._heartbeat.enter(Phase.LOOP)
        for task, action in zip(ready, actions, strict=True):
            if not task.action.done():
                task.action.set_result(action)
                task.has_action = True

    def _actions_for(self, ready: list[EnvTask]) -> Sequence[Any]:
        return self._act(np.array([task.position for task in ready]))

    def _report_task(self, task: EnvTask, fault: Fault) -> None:
        self._went_down(task.indices)
        task.has_action = False
        for waiting in (self._full, self._ready):  # it is in one only if other code of the env's cancelled its task
            if task in waiting:
                waiting.remove(task)
        self._recovery.report(task.indices, fault, self._steps_taken(task.indices))

    async def _close(self, task: EnvTask) -> None:
        await task.call(Phase.CLOSE, self._local.release(task.index))

    async def _close_after_fault(self, task: EnvTask) -> bool:
        """Whether it closed. An error here is a consequence of the fault, and is not reported."""
        try:
            await self._close(task)
        except BaseException as error:
            if self._stopping or isinstance(error, GeneratorExit):
                raise
            task.overdue = None
            task.running.uncancel()
            return False
        return True

    def _pass_on_error(self, running: asyncio.Task[None]) -> None:
        if not running.cancelled() and (error := running.exception()):
            self._fail_worker(error)

    def _fail_worker(self, error: BaseException) -> None:
        """Have the supervisor's call, or its next one, raise this."""
        self._error = self._error or error
        self._wake.set()

    def _after_look(self, stuck: tuple[EnvTask, Fault] | None) -> None:
        if stuck and self._error is None:
            self._report_task(*stuck)
            self._fail_worker(NeedsFreshProcess(f"env {stuck[0].index} ignored the cancellation of its call"))
        self._wake.set()
