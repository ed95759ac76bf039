"""The owner of a run's processes, threads and shared memory. Leaving its `async with` reaps them all."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import secrets
import socket
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

import psutil

from asyncrl.process import pulse, system
from asyncrl.process.child import Child, Launched, Role
from asyncrl.process.janitor import CHILD_BITS
from asyncrl.process.output import Output

T = TypeVar("T")
DESCRIPTORS_PER_CHILD = 4
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
#: The children share the cores, so a thread that waits for its team must soon give way to them.
_NO_SPINNING = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}


class Nursery:
    def __init__(self) -> None:
        self.children: set[Child] = set()
        self.outputs: defaultdict[str, Output] = defaultdict(Output)
        self._run = 1 << 37 | secrets.randbits(37)
        self._serials = itertools.count(1)
        self._chores: set[asyncio.Task[Any]] = set()
        self._janitor: subprocess.Popen[bytes] | None = None
        # Fixed now, so that a replacement starts like the first child whatever the host has changed since.
        self._path = [os.path.abspath(entry) for entry in [*sys.path, ""]]  # noqa: PTH100
        self._environment = {**dict.fromkeys(_THREAD_VARIABLES, "1"), **_NO_SPINNING, **os.environ}
        self._environment.pop("ASYNCRL_TOKEN", None)

    async def __aenter__(self) -> Self:
        self._threads = ThreadPoolExecutor(4, "asyncrl-process")
        self.segment = system.Segment.create()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._chore(self._close())

    async def spawn(self, role: Role) -> Child:
        return await self._chore(self._spawn(role))

    async def reap(self, child: Child) -> None:
        if child in self.children:
            self.children.remove(child)
            await self._chore(child.reap())

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    async def memory_mb(self) -> dict[Child, float]:
        """The resident memory of each child, with that of the processes it started."""

        def measure() -> Counter[int]:
            sizes: Counter[int] = Counter()
            for mark, process in system.marked(lambda mark: mark >> CHILD_BITS == self._run):
                with contextlib.suppress(psutil.Error):
                    sizes[mark] += process.memory_info().rss
            return sizes

        sizes = await self.blocking(measure)
        return {child: sizes[child.launched.mark] / 2**20 for child in self.children}

    async def _chore(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` to its end even if the caller is cancelled: half a spawn or half a kill leaks a process."""
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return await asyncio.shield(task)

    async def _spawn(self, role: Role) -> Child:
        serial = next(self._serials)
        if serial == 1:
            self._janitor = await self.blocking(self._launch_janitor)
        launched = await self.blocking(self._launch, role.service, self._run << CHILD_BITS | serial)
        output = self.outputs[role.name]
        output.begin(f"{role.name}, pid {launched.process.pid}")
        child = Child(role, launched, output, self._threads)
        await child.connect()
        self.children.add(child)
        return child

    async def _close(self) -> None:
        await asyncio.gather(*self._chores - {asyncio.current_task()}, return_exceptions=True)
        await asyncio.gather(*map(self.reap, list(self.children)))
        if self._janitor is not None:
            self._janitor.kill()
            await self.blocking(self._janitor.communicate)
        self.segment.close()
        self._threads.shutdown()

    def _popen(self, module: str, arguments: tuple[object, ...], **options: Any) -> subprocess.Popen[bytes]:
        # A fresh interpreter inherits no lock or connection and never re-imports the user's script. Its own
        # session keeps the terminal's Ctrl-C from it.
        code = f"import sys; sys.path[:] = {self._path!a}; from {module} import main; main(*{arguments!a})"
        return subprocess.Popen([sys.executable, "-u", "-c", code], start_new_session=True, **options)

    def _launch_janitor(self) -> subprocess.Popen[bytes]:
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return self._popen("asyncrl.process.janitor", (os.getpid(), self._run), env=self._environment, **streams)

    def _launch(self, service: str, mark: int) -> Launched:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pairs = [
                (ours.enter_context(near), theirs.enter_context(far))
                for near, far in (socket.socketpair() for _ in range(2))
            ]
            heart = theirs.enter_context(contextlib.closing(system.Segment.create()))
            heart.resize(pulse.SIZE)
            beats = pulse.Pulse(heart.map())
            fds = (pairs[0][1].fileno(), pairs[1][1].fileno(), heart.fd, self.segment.fd)
            process = self._popen(
                "asyncrl.process.serve",
                (service, *fds),
                env={**self._environment, system.MARK_VARIABLE: str(mark)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=fds,
            )
            ours.pop_all()
        return Launched(process, mark, beats, pairs[0][0], pairs[1][0])
