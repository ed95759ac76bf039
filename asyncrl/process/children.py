"""The owner of a run's processes, threads and shared memory. Leaving its `async with` reaps them all."""

import asyncio
import contextlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from asyncrl.process import heartbeat, system
from asyncrl.process.child import Child, Launched, Role
from asyncrl.process.interpreter import Interpreter
from asyncrl.process.output import Output

DESCRIPTORS_PER_CHILD = 4


class Children:
    def __init__(self) -> None:
        self.live: set[Child] = set()
        self.outputs: defaultdict[str, Output] = defaultdict(Output)
        self._shielded: set[asyncio.Task[Any]] = set()
        #: Called once every child is gone, by whoever has mapped `segment` and should let go of it.
        self.on_close: list[Callable[[], None]] = []
        self._python = Interpreter()
        self._launcher = system.Launcher(self._python)

    async def __aenter__(self) -> Self:
        self._threads = ThreadPoolExecutor(4, "asyncrl-process")
        self.segment = system.Segment.create()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._run_to_end(self._close())

    async def spawn(self, role: Role) -> Child:
        return await self._run_to_end(self._spawn(role))

    async def reap(self, child: Child) -> None:
        if child in self.live:
            self.live.remove(child)
            await self._run_to_end(child.reap())

    async def blocking[T](self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    async def memory_mb(self) -> dict[Child, float]:
        """The resident memory of each child, with that of the processes it started."""
        sizes = await self.blocking(self._launcher.memory, [child.process for child in self.live])
        return {child: sizes.get(child.process, 0) / 2**20 for child in self.live}

    async def _run_to_end[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` to its end even if the caller is cancelled: half a spawn or half a kill leaks a process."""
        task = asyncio.create_task(work)
        self._shielded.add(task)
        task.add_done_callback(self._shielded.discard)
        return await asyncio.shield(task)

    async def _spawn(self, role: Role) -> Child:
        launched = await self.blocking(self._launch, role)
        output = self.outputs[role.name]
        output.begin(f"{role.name}, pid {launched.process.pid}")
        child = Child(role, launched, output, self._threads)
        await child.connect()
        self.live.add(child)
        return child

    async def _close(self) -> None:
        await asyncio.gather(*self._shielded - {asyncio.current_task()}, return_exceptions=True)
        await asyncio.gather(*map(self.reap, list(self.live)))
        await self.blocking(self._launcher.close)
        for callback in self.on_close:
            callback()
        self.segment.close()
        self._threads.shutdown()

    def _launch(self, role: Role) -> Launched:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pairs = [
                (ours.enter_context(near), theirs.enter_context(far))
                for near, far in (system.socket_pair() for _ in range(2 + role.direct))
            ]
            memory = theirs.enter_context(contextlib.closing(system.Segment.create()))
            memory.resize(heartbeat.SIZE)
            beats = heartbeat.Heartbeat(memory.map())
            arguments = self._python.calling("asyncrl.process.serve", role.service, pickle.dumps(memory))
            process = self._launcher.start(arguments, [far for _, far in pairs], [memory, self.segment])
            ours.pop_all()
        return Launched(process, beats, *(near for near, _ in pairs))
