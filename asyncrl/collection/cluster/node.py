"""The Ray actor on a node. It keeps a pool of workers as a local run does, and relays their slots and faults."""

import asyncio
import contextlib
import os
import pickle
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from asyncrl.collection.cluster.messages import NodeAssignment, NodeCommands, NodeReport, Weights
from asyncrl.collection.cluster.sources import unpack_code
from asyncrl.collection.cluster.variables import drop_rays_thread_count
from asyncrl.collection.ledger import Slot
from asyncrl.collection.local_pool import LocalPool, check_descriptors
from asyncrl.collection.pool import SlotSource
from asyncrl.context import Context
from asyncrl.envs.messages import EnvCall
from asyncrl.errors import Fault
from asyncrl.process.children import Children
from asyncrl.process.serve import first_fault
from asyncrl.process.supervised import Supervised, watch_memory
from asyncrl.process.timing import StillTimer
from asyncrl.rollout.arena import Arena
from asyncrl.telemetry.events import Events

_BEAT_S = 0.25
_STATUS_S = 0.05
#: Incarnations of processes and streams count up from their agent's number times 2 to this, so they never repeat.
_AGENT_BITS = 32
_ON_A_NODE = {"learner.device": "cpu"}  # for its inference server: the actor reserves no GPU


class NodeAgent:
    """Its envs last only while the run is heard from: a node that is cut off must give their indices back."""

    def __init__(self, assignment: NodeAssignment) -> None:
        self._assignment, self._relay = assignment, _Relay(assignment)
        self._pool: _NodePool | None = None
        self._config = assignment.config
        self._messages_heard, self._status_at = 0, 0.0
        self._workers_reported = 0
        self._remembered = {call.key: call for call in assignment.remembered}
        self._closing = asyncio.Event()
        self._running: asyncio.Task[None] | None = None

    async def tell(self, commands: NodeCommands, weights: Weights) -> None:
        self._messages_heard += 1
        try:
            await self._obey(commands, weights)
        except Exception as error:  # nobody reads this call's result
            self._relay.fail(first_fault(error))

    async def _obey(self, commands: NodeCommands, weights: Weights) -> None:
        async with self._relay.in_order:
            for (board, version), reference in weights.items():
                self._relay.arena.boards[board].publish(await reference, version)
            for worker, slot in commands.slots.items():
                self._relay.grant(worker, slot)
        self._config = commands.config or self._config
        if commands.remembered is not None:
            self._remembered.clear()
            self._remembered.update({call.key: call for call in commands.remembered})
        if commands.call:
            self._calling = asyncio.create_task(self._call(*commands.call))
        if pool := self._pool:
            if commands.config:
                pool.context.config = pickle.loads(commands.config).updated(_ON_A_NODE)
            for worker in commands.replace:
                pool.replace_on_request(worker)
            if commands.wants_stacks:
                found = await asyncio.gather(*(handle.stack() for handle in pool.handles))
                self._relay.news.stacks = [
                    {**entry, "who": f"{entry['who']} on {self._assignment.node.name}"} for entry in found
                ]

    async def _call(self, call: EnvCall, envs: set[int]) -> None:
        """The run asks again for whatever is left unanswered."""
        answers = await self._pool.ask(call, envs) if self._pool else {}
        self._relay.news.answers = answers
        self._relay.has_news.set()

    async def report(self, commands: NodeCommands, weights: Weights) -> NodeReport:
        """`tell`, then wait a moment for news. With none, it is a heartbeat."""
        await self.tell(commands, weights)
        self._running = self._running or asyncio.create_task(self._run())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BEAT_S):
                await self._relay.has_news.wait()
        return self._take_report()

    async def close(self) -> NodeReport:
        self._closing.set()
        if self._running:
            await self._running
        return self._take_report()

    def _take_report(self) -> NodeReport:
        report, pool = self._relay.take(), self._pool
        if pool:
            report.probe = pool.probe.value if self._assignment.plan is None else None
            report.info_names, pool.info_names = pool.info_names, set()
            regrouped = len(pool.workers) != self._workers_reported
            if regrouped or time.monotonic() - self._status_at > _STATUS_S or self._closing.is_set():
                self._workers_reported = len(pool.workers)
                self._status_at, report.outage = time.monotonic(), pool.outage()
                report.workers = [(each.envs, each.worker_status(), each.child_status()) for each in pool.workers]
            outputs = pool.context.children.outputs.items()
            report.outputs = {name: data for name, output in outputs if (data := output.take())}
        return report

    async def _run(self) -> None:
        try:
            # Among Ray's own files, with which it goes if Ray ends this process.
            node: Any = ray._private.worker.global_worker.node
            with tempfile.TemporaryDirectory(prefix="asyncrl-", dir=node.get_session_dir_path()) as mirror:
                self._relay.mirror = mirror
                context = self._prepare(Path(mirror))
                async with context.children:
                    self._pool = pool = _NodePool(context, self._relay, self._assignment)
                    pool.remembered = self._remembered
                    try:
                        await self._serve_pool(pool)
                    finally:
                        await asyncio.gather(*(handle.retire() for handle in pool.handles))
        except Exception as error:
            self._relay.fail(first_fault(error))
        else:
            if not self._closing.is_set():
                os._exit(1)  # its envs are closed, and nobody may be there to end it

    def _prepare(self, mirror: Path) -> Context:
        assignment = self._assignment
        drop_rays_thread_count()
        check_descriptors(len(assignment.workers) + 1)
        unpack_code(assignment.code, mirror)
        return Context(
            pickle.loads(self._config).updated(_ON_A_NODE),
            assignment.recipe,
            assignment.seeds,
            1,
            Children(),
            self._relay,
        )

    async def _serve_pool(self, pool: _NodePool) -> None:
        """Until the agent is closed, or the run has been silent for too long."""
        async with asyncio.TaskGroup() as group:
            pool.begin(group)
            watching = group.create_task(watch_memory(pool.context.children, lambda: pool.handles))
            silence = StillTimer()
            while silence.sample(time.monotonic(), self._messages_heard) < self._assignment.timeout_s:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), _BEAT_S)
                    break
            for task in (watching, *pool.keeping):
                task.cancel()


class _Relay(Events):
    """Stands in for the run's slots and events, and writes down what they are told for the next report."""

    pool: _NodePool
    arena: Arena
    #: How many each env has.
    streams: int
    mirror = ""

    def __init__(self, assignment: NodeAssignment) -> None:
        super().__init__(str)
        self._node = assignment.node.name
        self._asked: dict[int, asyncio.Future[Slot]] = {}
        self._holding: dict[int, range] = {}
        self._filled: list[int] = []
        self.news, self.has_news, self.in_order = NodeReport(), asyncio.Event(), asyncio.Lock()

    def take(self) -> NodeReport:
        report, self.news = self.news, NodeReport()
        self.has_news.clear()
        if self._filled:
            report.rollouts, self._filled = self.arena.pack(self._filled), []
        return report

    def acquire(self, worker: int, width: int) -> asyncio.Future[Slot]:
        if worker not in self._asked:  # else its predecessor's request is still on the way
            self.news.asking[worker] = width
            self.has_news.set()
        self._asked[worker] = future = asyncio.get_running_loop().create_future()
        return future

    def grant(self, worker: int, slot: Slot) -> None:
        """Here a worker's columns are numbered like its streams. They are copied out before it gets its next slot."""
        envs = next(each.envs for each in self.pool.workers if each.number == worker)
        first = envs.start * self.streams
        self._holding[worker] = columns = range(first, first + len(slot.columns))
        if (future := self._asked.pop(worker)).done():
            self.give_back(worker, 0)
        else:
            future.set_result(Slot(columns, slot.version))

    def give_back(self, worker: int, filled: int) -> None:
        if worker in self._holding:
            self._filled += self._holding.pop(worker)[:filled]
            self.news.filled[worker] = filled
            self.has_news.set()

    def emit(self, name: str, message: str = "", /, **fields: Any) -> None:
        self.news.messages.append((name, f"On node {self._node}: {message}"))

    def fault(self, fault: Fault, **flags: bool) -> None:
        self.news.faults.append((self._placed(fault), flags))

    def warning(self, fault: Fault) -> None:
        self.news.warnings.append(self._placed(fault))

    def fail(self, fault: Fault) -> None:
        self.news.fatal = self._placed(fault)
        self.has_news.set()

    def _placed(self, fault: Fault) -> Fault:
        """With its node, and with the paths that the user knows."""
        fault = fault.scrubbed(lambda text: text.replace(self.mirror, ""))
        return replace(fault, node=self._node, where=fault.where.replace(self.mirror, ""))


class _NodePool(LocalPool):
    def __init__(self, context: Context, relay: _Relay, assignment: NodeAssignment) -> None:
        super().__init__(context)
        self._relay, self._assignment, relay.pool = relay, assignment, self
        self.keeping: list[asyncio.Task[None]] = []

    @property
    def source(self) -> SlotSource:
        return self._relay

    def begin(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks, assignment = tasks, self._assignment
        if assignment.plan:
            probe, placement, plan = assignment.plan
            arena = replace(plan.arena, columns=plan.arena.envs * plan.arena.shapes.streams)
            self.context.children.segment.resize(arena.size)
            self.probe.settle(probe)
            self.placement.settle(placement)
            self.adopt(replace(plan, arena=arena))
            self._relay.arena, self._relay.streams = self.arena, arena.shapes.streams
            for columns in (self.arena.open_columns, *(policy.open_columns for policy in self.arena.policies)):
                columns.store.incarnations[:] = assignment.number << _AGENT_BITS
            if placement.central:
                self._start_inference()
        for number, envs in assignment.workers.items():
            self._start_worker(number, envs)

    def _number_for(self, envs: range) -> int:
        """One that no other node can choose."""
        assert self.placement.value is not None
        return self.placement.value.workers + envs.start

    def _supervise(self, handle: Supervised) -> None:
        handle.incarnation = self._assignment.number << _AGENT_BITS
        self.keeping.append(self._tasks.create_task(handle.supervise()))
