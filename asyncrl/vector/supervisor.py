"""The thread that keeps the workers alive. It has a loop of its own, so the user's thread may have any or none."""

import asyncio
import contextlib
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gymnasium.vector import AutoresetMode

from asyncrl.collection.local_pool import has_descriptors_for
from asyncrl.collection.placement import most_workers, place, regroup, share_envs, split
from asyncrl.context import Context, SetOnce
from asyncrl.envs.health import EnvHealth, Outage, WorkerLife
from asyncrl.envs.messages import StepTiming
from asyncrl.envs.outages import watch_outages
from asyncrl.errors import ConfigError, RunFailed
from asyncrl.process.serve import first_error
from asyncrl.process.supervised import watch_memory
from asyncrl.vector.buffers import Buffers
from asyncrl.vector.handle import EnvLost, WorkerHandle, WorkerLost, WorkerUp
from asyncrl.vector.messages import Plan, Probe
from asyncrl.vector.records import Records

#: An exception is the last news. It comes once everything has been cleaned up.
News = Plan | WorkerUp | WorkerLost | EnvLost | BaseException
#: An env that takes longer to build is not built a second time just to be timed.
_CHEAP_BUILD_S = 5.0
_UNTIMED_WORKERS_PER_CORE = 8


class Supervisor:
    """Its `news` is for the user's thread. `bell` can be read whenever there is some."""

    def __init__(self, context: Context, mode: AutoresetMode, records: Records) -> None:
        self.context, self._mode, self._records = context, mode, records
        self.health = EnvHealth(context.config.env.count)
        self.plan: SetOnce[Plan] = SetOnce()
        self.news: deque[News] = deque()
        self.bell, self._ringer = socket.socketpair()
        self.bell.setblocking(False)
        self._ringer.setblocking(False)
        #: Kept by the user's thread: whether it has waited for envs lately, and whether for all of them at once.
        self.wanted, self.lockstep = False, True
        self._handles: list[WorkerHandle] = []
        self._crashes = 0
        self._stop = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="asyncrl-vector", daemon=True)
        self._thread.start()

    # For the user's thread.

    def replace_workers(self) -> None:
        for handle in self._handles:
            self._soon(handle.replace_on_request)

    def close(self) -> None:
        """Close the envs, and return once no process is left."""
        self._soon(self._stop.set)
        # The garbage collector may call from one of the threads that do the closing.
        if not threading.current_thread().name.startswith(("asyncrl-vector", "asyncrl-process")):
            self._thread.join()

    def _soon(self, action: Callable[[], Any]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(action)

    # For the handles.

    def tell(self, news: News) -> None:
        self.news.append(news)
        with contextlib.suppress(OSError):  # it is ringing already, or nobody listens any more
            self._ringer.send(b"!")

    def needs_timing(self, probe: Probe) -> bool:
        config = self.context.config
        must_share = config.is_auto("workers.count") and config.env.count > self.context.cores
        return must_share and not probe.coroutine and probe.build_s < _CHEAP_BUILD_S

    def settle(self, probe: Probe, timing: StepTiming | None) -> None:
        config, cores, segment = self.context.config, self.context.cores, self.context.children.segment
        self._placement = place(config, timing, cores, coroutine=probe.coroutine)
        workers = self._placement.workers
        if config.is_auto("workers.count") and not probe.coroutine:
            # With no policy in them, even the quickest envs gain from a second worker.
            workers = max(workers, min(2, cores)) if timing else cores * _UNTIMED_WORKERS_PER_CORE
        groups = share_envs(config.env.count, min(workers, config.env.count))
        plan = Plan(probe, self._mode, groups, cores, recorded=self.context.keep_fault is not None)
        segment.resize(Buffers(plan, None).size)
        self.buffers = Buffers(plan, segment.map())
        self.health.steps, self.health.episodes = self.buffers.steps, self.buffers.episodes
        self._handles[0].envs = plan.groups[0]
        self.plan.settle(plan)
        self.tell(plan)

    def regroup(self, handle: WorkerHandle, life: WorkerLife) -> None:
        """Share out the envs of a worker that keeps crashing, by the rules for workers that hold no policy."""
        self._crashes += 1
        cores, plan = self.context.cores, self.plan.value
        assert plan is not None
        parts, _ = regroup(self._placement, life, self._crashes, plan.count, cores, central=True)
        if parts == 1 or len(self._handles) >= most_workers(cores, central=True) or not has_descriptors_for(parts):
            return
        (handle.envs, *others), message = split(handle.name, handle.envs, parts, life.culprit)
        self.context.events.emit("regrouped", message, worker=self._handles.index(handle))
        for envs in others:
            self._add_worker(envs)
        self.plan.value = replace(plan, groups=[each.envs for each in self._handles])

    def _add_worker(self, envs: range) -> None:
        self._handles.append(handle := WorkerHandle(self, len(self._handles), envs))
        self._tasks.create_task(handle.supervise())

    def _run(self) -> None:
        with contextlib.closing(self._loop), self._ringer:
            try:
                self._loop.run_until_complete(self._supervise())
            except BaseException as error:
                self.tell(self._last_words(first_error(error)))
            finally:
                self._records.close()

    def _last_words(self, error: BaseException) -> BaseException:
        if not isinstance(error, RunFailed):
            return error
        fault = error.fault.scrubbed(self.context.events.redact)
        self.context.events.emit("failed", **fault.to_json())
        return ConfigError(fault.detail) if fault.kind == "config" else RunFailed(fault)

    async def _supervise(self) -> None:
        async with self.context.children:
            working, stopping = asyncio.create_task(self._work()), asyncio.create_task(self._stop.wait())
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            working.cancel()
            stopping.cancel()
            await asyncio.wait([working, stopping])
            # While the interpreter exits, no thread can be had for the last kill. The janitor does that then.
            await asyncio.gather(*(handle.retire() for handle in self._handles), return_exceptions=True)
            if not working.cancelled():
                working.result()

    async def _work(self) -> None:
        context = self.context
        async with asyncio.TaskGroup() as tasks:
            self._tasks = tasks
            tasks.create_task(self._records.write_forever())
            self._add_worker(range(1))
            for envs in (await self.plan.get()).groups[1:]:
                self._add_worker(envs)
            if context.config.workers.max_memory_mb:
                tasks.create_task(watch_memory(context.children, lambda: self._handles))
            await watch_outages(context, self._outage, self._blocks, self._take_wanted, lambda: asyncio.sleep(0))

    def _outage(self) -> Outage | None:
        return self.health.outage(time.monotonic())

    def _blocks(self, outage: Outage) -> bool:
        return self.lockstep or outage.envs_down >= self.context.config.env.count

    def _take_wanted(self) -> bool:
        wanted, self.wanted = self.wanted, False
        return wanted
