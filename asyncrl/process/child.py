"""The supervisor's handle on one child process."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, cast

import cloudpickle
import psutil

from asyncrl.errors import Fault, Phase
from asyncrl.errors.frames import describe_dump
from asyncrl.process import system
from asyncrl.process.framing import Unframer, frame
from asyncrl.process.heartbeat import INTERRUPT, Heartbeat
from asyncrl.process.output import Output
from asyncrl.process.serve import invoke
from asyncrl.process.timing import Deadline, StillTimer

TICK_S = 0.1
_NO_STACK = "It has no stack to show: it is starting or has ended."
_STACK_WAIT_S = 0.25
#: How long an interpreter that has been told to end may sit idle, and how long it may take in all.
_IDLE_EXIT_S, _LONGEST_EXIT_S = 1.0, 10.0


class ChildFault(Exception):
    """A call raised in the child, or the child was lost."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


@dataclass(frozen=True)
class Role:
    """What a child is for, and the terms that it works under."""

    name: str
    service: str
    deadline: Callable[[Phase], Deadline]
    on_slow: Callable[[Fault], None]
    on_notice: Callable[[Any], None]
    #: Whether it gets a further socket, for traffic that must not wait for the supervisor's loop.
    direct: bool = False


@dataclass(frozen=True)
class Launched:
    process: system.Process
    heartbeat: Heartbeat
    channel: socket.socket
    stacks: socket.socket
    direct: socket.socket | None = None


class _Stream(asyncio.Protocol):
    def __init__(self, on_data: Callable[[bytes], None]) -> None:
        self._on_data = on_data
        self.closed = asyncio.get_running_loop().create_future()

    async def read_from(self, end: socket.socket | IO[bytes]) -> asyncio.BaseTransport:
        if isinstance(end, socket.socket):
            return (await asyncio.get_running_loop().create_connection(lambda: self, sock=end))[0]
        return _PipeReader(end, self)

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)


class _PipeReader(asyncio.BaseTransport):
    """uvloop's own closes a pipe's descriptor twice, and by then another thread may have opened a file with it."""

    def __init__(self, pipe: IO[bytes], stream: _Stream) -> None:
        super().__init__()
        self._pipe, self._stream, self._loop = pipe, stream, asyncio.get_running_loop()
        self._loop.add_reader(pipe.fileno(), self._read)

    def _read(self) -> None:
        if data := os.read(self._pipe.fileno(), 1 << 18):
            self._stream.data_received(data)
        else:
            self.close()

    def close(self) -> None:
        if not self._pipe.closed:
            self._loop.remove_reader(self._pipe.fileno())
            self._pipe.close()
            self._stream.connection_lost(None)


class _MethodNames:
    """Stands for a child's service in the supervisor, which must not import it. Each attribute is its own name."""

    def __getattr__(self, name: str) -> str:
        return name


class Child[S = Any](Executor):
    """An executor over one process. Calls run there in order, and under the role's deadlines.

    Unlike a thread, the process can be killed when it is stuck. Use a child from its own event loop only.
    """

    def __init__(self, role: Role, launched: Launched, output: Output, threads: Executor) -> None:
        self.role, self.process, self.heartbeat, self.pid = (
            role,
            launched.process,
            launched.heartbeat,
            launched.process.pid,
        )
        self._launched, self._output, self._threads = launched, output, threads
        #: For naming a method in `call`, so that its arguments and its result are type-checked.
        self.service = cast(S, _MethodNames())
        #: Our end of that further socket, which the role's user must close.
        self.direct = launched.direct
        #: Whether a child that is idle within a call only waits for more work, so that no deadline runs.
        self.may_rest: Callable[[], bool] = lambda: False
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[Fault] = self._loop.create_future()
        self._dismissed: asyncio.Future[Fault] = self._loop.create_future()
        self.timer = StillTimer()
        self._calls: deque[Future[Any]] = deque()
        self._interrupted = False
        self._unframer = Unframer()
        self._dump = bytearray()
        self._asking = asyncio.Lock()
        self._channel, self._stacks = _Stream(self._receive), _Stream(self._dump.extend)
        self._pipe = _Stream(output.add)
        self._transports: list[Any] = []
        self._watcher: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        ends = (self._launched.channel, self._launched.stacks, self.process.output)
        for stream, end in zip((self._channel, self._stacks, self._pipe), ends, strict=True):
            self._transports.append(await stream.read_from(end))
        self._watcher = asyncio.create_task(self._watch(), name=f"watch {self.role.name}")

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        if self.lost.done():
            future.set_exception(ChildFault(self.lost.result()))
            return future
        request = frame(cloudpickle.dumps((partial(fn, *args, **kwargs), self._interrupted)))
        self._interrupted = False
        self._calls.append(future)
        if not self._transports[0].is_closing():
            self._transports[0].write(request)
        return future

    def call[**P, T](self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Run a method of `self.service` in the child."""
        return self._loop.run_in_executor(self, partial(invoke, cast(str, method), *args, **kwargs))

    def interrupt(self) -> None:
        """Ask the child to drop the calls made so far, at its next safe point. They return None."""
        self.heartbeat.cells[INTERRUPT] = 1
        self._interrupted = True

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def dismiss(self, fault: Fault) -> None:
        """Have this child's user give it up. Unlike a lost child, it can still be asked to close."""
        if not self._dismissed.done():
            self._dismissed.set_result(fault)

    async def during[T](self, waiting: Awaitable[T]) -> T:
        """Await something, but raise as soon as this child is lost or dismissed."""
        future: asyncio.Future[Any] = asyncio.ensure_future(waiting)
        try:
            if not future.done():
                await asyncio.wait([future, self._dismissed], return_when=asyncio.FIRST_COMPLETED)
            if future.done():
                return cast(T, future.result())
            raise ChildFault(self._dismissed.result())
        finally:
            future.cancel()

    def attribute(self, fault: Fault) -> Fault:
        return replace(fault, who=self.role.name, pid=self.pid)

    async def locate(self, *, wake: bool = False) -> tuple[str, str]:
        """Where the child is now: the user's `file:line` and the stack. `wake` continues a stopped process."""
        async with self._asking:
            if (stopped := self.process.is_stopped()) and not wake:
                return "", "It is stopped, by SIGSTOP or a debugger."
            if self.lost.done() or not self.heartbeat.read().beats or self._transports[1].is_closing():
                return "", _NO_STACK
            self._dump.clear()
            if not stopped:
                self._transports[1].write(b"?")
            if stopped or not await self._await_dump(_STACK_WAIT_S):
                # It is stopped or native code holds the GIL, so the frames stand still and are safe to read.
                self.process.force_dump()
                await self._await_dump(self.process.FORCED_DUMP_S)
            if self.lost.done():  # the threads that would read the dump may be gone as well
                return "", _NO_STACK
            where, stack = await self._read_dump()
            return where, stack or "It did not answer the request for its stack."

    async def _overdue(self, action: str, advice: str, *, final: bool) -> Fault:
        reading = self.heartbeat.read()
        detail = "its process was stopped, by SIGSTOP or a debugger" if self.process.is_stopped() else ""
        where, stack = await self.locate(wake=final) if final or not detail else ("", "")
        stack = stack if where or not detail else ""  # stopped outside the user's code, it has nothing to show
        fault = reading.locate(Fault("hang", action, detail, where=where, traceback=stack, advice=advice))
        return self.attribute(fault)

    async def let_exit(self) -> None:
        """Give the interpreter a moment to end by itself, so that the user's files are flushed and atexit runs."""
        if not self._transports[0].is_closing():
            self._transports[0].write_eof()
        idle_s, give_up = 0.0, self._loop.time() + _LONGEST_EXIT_S
        with contextlib.suppress(psutil.Error):
            while not self._stacks.closed.done() and idle_s < _IDLE_EXIT_S and self._loop.time() < give_up:
                await asyncio.wait([self._stacks.closed], timeout=TICK_S)
                idle_s += TICK_S * (psutil.Process(self.pid).status() != psutil.STATUS_RUNNING)

    async def reap(self) -> None:
        """Kill the child and all that it started, and release what the supervisor holds for it."""
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        self._lose(self.attribute(Fault("crash", "was ended by the supervisor")))
        await self._loop.run_in_executor(self._threads, self.process.kill)
        await asyncio.wait([self._pipe.closed], timeout=TICK_S)  # for the rest of its output
        self.heartbeat.freeze()
        channel, stacks, pipe = self._transports
        channel.abort()
        stacks.abort()
        pipe.close()
        await asyncio.wait([self._channel.closed, self._stacks.closed, self._pipe.closed], timeout=1)

    def _receive(self, data: bytes) -> None:
        for payload in self._unframer.feed(data):
            if self.lost.done():
                return
            kind, content = pickle.loads(payload)
            if kind == "notice":
                self.role.on_notice(content)
            elif kind == "result":
                self._calls.popleft().set_result(content)
            else:
                self._calls.popleft().set_exception(ChildFault(self.attribute(content)))

    def _lose(self, fault: Fault) -> None:
        if not self.lost.done():
            self.lost.set_result(fault)
        self.dismiss(fault)
        while self._calls:
            self._calls.popleft().set_exception(ChildFault(fault))

    async def _watch(self) -> None:
        warned_of = None
        # Poll as well as listen: a fork of the child keeps the channel open after the child has died.
        while not self._channel.closed.done() and self.process.poll() is None:
            reading = self.heartbeat.read()
            deadline = self.role.deadline(reading.phase)
            resting = not self.busy or (reading.phase == Phase.IDLE and self.may_rest())
            still_s = self.timer.sample(self._loop.time(), None if resting else reading)
            if still_s >= deadline.seconds:
                return self._lose(await self._overdue(*deadline.missed(), final=True))
            if still_s >= deadline.warn_s and warned_of != reading:
                warned_of = reading
                self.role.on_slow(await self._overdue(*deadline.nearing(), final=False))
                continue
            await asyncio.wait([self._channel.closed], timeout=TICK_S)
        return self._lose(await self._describe_death())

    async def _describe_death(self) -> Fault:
        await asyncio.wait([self._stacks.closed, self._pipe.closed], timeout=TICK_S)
        for _ in range(30):
            if (code := self.process.poll()) is not None:
                break
            await asyncio.sleep(0.01)
        if code in (-signal.SIGTERM, -signal.SIGINT):  # if the whole job was signalled, this is no fault
            await asyncio.sleep(3 * TICK_S)
        reading = self.heartbeat.read()
        where, stack = await self._read_dump()
        action, advice = ("closed its pipe to the supervisor", "") if code is None else self.process.describe_exit(code)
        fault = reading.locate(Fault("crash", action, where=where, traceback=stack, advice=advice))
        return self.attribute(replace(fault, output=self._output.tail()))

    async def _await_dump(self, wait_s: float) -> bool:
        """Wait for a dump to arrive and stop growing."""
        size, give_up = 0, self._loop.time() + wait_s
        while len(self._dump) != size or (not size and self._loop.time() < give_up):
            size = len(self._dump)
            await asyncio.sleep(0.03)
        return size > 0

    async def _read_dump(self) -> tuple[str, str]:
        def describe(dump: bytes) -> tuple[str, str]:
            return describe_dump((dump or self.process.stored_dump()).decode(errors="replace"))

        sent = bytes(self._dump)
        self._dump.clear()
        return await self._loop.run_in_executor(self._threads, describe, sent)
