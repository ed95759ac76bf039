"""Coroutine envs take their requests side by side, each under its own deadline, and each replies when it is done."""

import asyncio
import contextlib
import pickle
import socket
from collections.abc import Callable
from typing import Any

from asyncrl.envs.build import Built
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.drivers.env_task import EnvTask, cancel_and_close, watch_deadlines
from asyncrl.envs.recovery import NOT_AN_ENVS_FAULT
from asyncrl.envs.simulators import CANNOT_TELL
from asyncrl.errors import Fault, NeedsFreshProcess, Phase
from asyncrl.process.framing import Unframer
from asyncrl.process.serve import fault_from, notify
from asyncrl.vector.hosts.base import Host
from asyncrl.vector.messages import Kind, Revival
from asyncrl.vector.pickling import unpack

_CLOSE_AFTER_FAULT_S = 0.5


class CoroutineHost(Host):
    """Each env keeps one task for all its calls, as a timeout or a connection of its own may be tied to that task."""

    def serve(self, line: socket.socket) -> None:
        self._loop = loop = self._local.loop
        self._tasks = {index: EnvTask(index, index, self._heartbeat) for index in self._indices}
        self._requests: dict[int, asyncio.Queue[tuple[Kind, Any, Revival | None]]] = {
            index: asyncio.Queue() for index in self._indices
        }
        self._has_reply, self._stopping = asyncio.Event(), False
        line.setblocking(False)
        for task in self._tasks.values():
            task.running = loop.create_task(self._serve_and_rebuild(task))
        self._running = [task.running for task in self._tasks.values()]
        watching = watch_deadlines(self._tasks.values(), self._heartbeat, lambda: self._rules, notify, self._after_look)
        self._running += map(loop.create_task, (self._read(line), self._write(line), watching))
        ended, _ = loop.run_until_complete(asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED))
        ended.pop().result()

    def stop(self) -> None:
        self._stopping = True
        self._heartbeat.enter(Phase.CLOSE)
        cancel_and_close(self._loop, self._running, self._tasks.values(), self._close)

    async def _read(self, line: socket.socket) -> None:
        unframer = Unframer()
        with contextlib.suppress(ConnectionError):
            while data := await self._loop.sock_recv(line, 1 << 16):
                for request in unframer.feed(data):
                    kind, indices, packed, revivals = pickle.loads(request)
                    for index, argument in zip(indices or self._indices, unpack(packed), strict=True):
                        self._requests[index].put_nowait((kind, argument, revivals.get(index)))

    async def _write(self, line: socket.socket) -> None:
        """One reply carries all that have finished since the last."""
        with contextlib.suppress(ConnectionError):
            while await self._has_reply.wait():
                self._has_reply.clear()
                await self._loop.sock_sendall(line, self._take_reply())

    async def _serve_and_rebuild(self, task: EnvTask) -> None:
        index = task.index
        while True:
            kind, argument, revival = await self._requests[index].get()
            try:
                if kind == "step":
                    await self._step(task, self._envs[index], argument)
                else:
                    await self._perform(kind, index, argument, revival)
                if task.overdue:  # a call that timed out is a fault, whatever the env made of its cancellation
                    raise TimeoutError
            except BaseException as error:  # an env may raise CancelledError or SystemExit of its own
                if self._stopping or isinstance(error, GeneratorExit):
                    return
                if isinstance(error, NOT_AN_ENVS_FAULT):
                    raise
                await self._recover(task, error)
            else:
                self._reply.done.append(index)
                self._has_reply.set()

    async def _step(self, task: EnvTask, env: CheckedEnv, action: Any) -> None:
        index, buffers = env.index, self._buffers
        buffers.terminated[index] = buffers.truncated[index] = False
        if index in self._ended:
            buffers.rewards[index] = 0.0
            info = await self._reset_by_itself(env)
        else:
            if self._recorder:
                self._recorder.steps([index], [action], ())
            task.step = env.steps + 1
            result = await task.call(Phase.STEP, env.env.step, action)
            buffers.rewards[index], terminated, truncated = env.accept_step(result, buffers.obs, index)
            if self._parts.object_paths:
                self._keep_objects(env, result[0])
            info = await self._end_episode(env, result, terminated) if terminated or truncated else env.info
        env.check_values(buffers.obs, index)
        self._keep_info(index, info)
        buffers.steps[index] += 1

    async def _recover(self, task: EnvTask, error: BaseException) -> None:
        was_built = task.index in self._envs
        self._report(task.index, task.overdue or fault_from(error, task.reading()))
        self._has_reply.set()
        task.running.uncancel()
        try:
            async with asyncio.timeout(_CLOSE_AFTER_FAULT_S):
                await self._close(task)
        except BaseException as consequence:
            if self._stopping or isinstance(consequence, GeneratorExit):
                raise
            was_built = False
        # Envs are built side by side, so nothing but a clean `close` shows that its simulator is gone.
        if not was_built and self._local.simulators.any():
            raise NeedsFreshProcess(CANNOT_TELL)
        await asyncio.sleep(self._recovery.schedule(task.indices, error))

    async def _close(self, task: EnvTask) -> None:
        task.overdue = None
        await task.call(Phase.CLOSE, self._local.release(task.index))

    def _after_look(self, stuck: tuple[EnvTask, Fault] | None) -> None:
        if stuck:
            task, fault = stuck
            self._report(task.index, fault)
            raise NeedsFreshProcess(f"env {task.index} ignored the cancellation of its call")

    async def _invoke(self, index: int, phase: Phase, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await self._tasks[index].call(phase, function, *args, **kwargs)

    async def _create(self, index: int) -> Built:
        return await self._local.build_through(self._tasks[index].call, index)
