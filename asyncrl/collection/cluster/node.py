"""The Ray actor on a node. It keeps a pool of workers as a local run does, and relays their slots and faults."""

from __future__ import annotations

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

from asyncrl.collection.cluster.messages import NodeAssignment, NodeCommands, NodeReport
from asyncrl.collection.cluster.sources import unpack_code
from asyncrl.collection.inference.handle import InferenceHandle
from asyncrl.collection.ledger import Grant
from asyncrl.collection.local_pool import LocalPool, WorkerHandle, check_descriptors
from asyncrl.collection.pool import SlotSource
from asyncrl.context import Context
from asyncrl.errors import Fault
from asyncrl.process.children import Children
from asyncrl.process.serve import first_fault
from asyncrl.process.timing import StillTimer
from asyncrl.rollout.arena import Arena
from asyncrl.rollout.data import gather
from asyncrl.run.watchdog import stacks, watch_memory
from asyncrl.telemetry.events import Events

_BEAT_S = 0.25
_GLANCE_S = 0.05
#: A handle's incarnations on this host count up from the host's number, above these bits.
_HOST_BITS = 16
_ON_A_NODE = {"learner.device": "cpu"}  # for its inference server: the actor reserves no GPU


class NodeAgent:
    """Its envs last only while the run is heard from: a node that is cut off must give their indices back."""

    def __init__(self, charter: NodeAssignment) -> None:
        self._charter, self._relay = charter, _Relay(charter)
        self._pool: LocalPool | None = None
        self._config = charter.config
        self._letters, self._glanced_at = 0, 0.0
        self._closing = asyncio.Event()
        self._hosting: asyncio.Task[None] | None = None

    async def tell(self, mail: NodeCommands, weights: dict[int, Any]) -> None:
        """`weights` are references into Ray's object store, by version."""
        self._letters += 1
        try:
            await self._obey(mail, weights)
        except Exception as error:  # nobody reads this call's result
            self._relay.fail(first_fault(error))

    async def _obey(self, mail: NodeCommands, weights: dict[int, Any]) -> None:
        async with self._relay.in_order:
            for version, reference in weights.items():
                self._relay.arena.weights.publish(await reference, version)
            for worker, grant in mail.grants.items():
                self._relay.grant(worker, grant.version)
        self._config = mail.config or self._config
        if pool := self._pool:
            if mail.config:
                pool.context.config = pickle.loads(mail.config).updated(_ON_A_NODE)
            for worker in mail.replace:
                pool.replace_on_request(worker)
            if mail.wants_stacks:
                found = await stacks(pool.handles)
                self._relay.news.stacks = [
                    {**entry, "who": f"{entry['who']} on {self._charter.node.name}"} for entry in found
                ]

    async def report(self, mail: NodeCommands, weights: dict[int, Any]) -> NodeReport:
        """`tell`, then wait a moment for news. With none, it is a heartbeat."""
        await self.tell(mail, weights)
        self._hosting = self._hosting or asyncio.create_task(self._host())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_BEAT_S):
                await self._relay.has_news.wait()
        return self._take_report()

    async def close(self) -> NodeReport:
        self._closing.set()
        if self._hosting:
            await self._hosting
        return self._take_report()

    def _take_report(self) -> NodeReport:
        report, pool = self._relay.take(), self._pool
        if pool:
            report.sample = pool.probe.value if self._charter.plan is None else None
            if time.monotonic() - self._glanced_at > _GLANCE_S or self._closing.is_set():
                self._glanced_at, report.status, report.child_statuses = (
                    time.monotonic(),
                    pool.status(),
                    pool.child_statuses(),
                )
            outputs = pool.context.children.outputs.items()
            report.outputs = {name: data for name, output in outputs if (data := output.take())}
        return report

    async def _host(self) -> None:
        try:
            # Among Ray's own files, with which it goes if Ray ends this process.
            node: Any = ray._private.worker.global_worker.node
            with tempfile.TemporaryDirectory(prefix="asyncrl-", dir=node.get_session_dir_path()) as mirror:
                self._relay.mirror = mirror
                context = self._prepare(Path(mirror))
                async with context.children:
                    self._pool = pool = _NodePool(context, self._relay)
                    try:
                        await self._keep(pool)
                    finally:
                        await asyncio.gather(*(handle.retire() for handle in pool.handles))
        except Exception as error:
            self._relay.fail(first_fault(error))
        else:
            if not self._closing.is_set():
                os._exit(1)  # its envs are closed, and nobody may be there to end it

    def _prepare(self, mirror: Path) -> Context:
        charter = self._charter
        os.environ["OMP_NUM_THREADS"] = "1"  # Ray sets it to the CPUs of the whole actor
        check_descriptors(len(charter.workers) + 1)
        unpack_code(charter.code, mirror)
        return Context(
            pickle.loads(self._config).updated(_ON_A_NODE), charter.recipe, charter.seeds, 1, Children(), self._relay
        )

    async def _keep(self, pool: LocalPool) -> None:
        charter = self._charter
        pool.workers = [WorkerHandle(pool, number, envs) for number, envs in charter.workers.items()]
        if charter.plan:
            sample, placement, orders = charter.plan
            # A worker holds one slot at a time, and what it has filled is copied out before the next.
            plan = replace(orders.arena, columns=sum(map(len, charter.workers.values())))
            pool.context.children.segment.resize(plan.size)
            self._relay.arena = plan.open(pool.context.children.segment.map())
            pool.probe.settle(sample)
            pool.placement.settle(placement)
            pool.plan.settle(replace(orders, arena=plan))
            pool.inference = InferenceHandle(pool) if placement.central else None
        async with asyncio.TaskGroup() as group:
            for handle in pool.handles:
                handle.incarnation = charter.number << _HOST_BITS
            tasks = [group.create_task(handle.keep()) for handle in pool.handles]
            tasks.append(group.create_task(watch_memory(pool.context, lambda: pool.handles)))
            silence = StillTimer()
            while silence.sample(time.monotonic(), self._letters) < charter.timeout_s:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), _BEAT_S)
                    break
            for task in tasks:
                task.cancel()


class _Relay(Events):
    """Stands in for the run's slots and events, and writes down what they are told."""

    arena: Arena
    mirror = ""

    def __init__(self, charter: NodeAssignment) -> None:
        super().__init__(str)
        self._node, self._columns, start = charter.node.name, dict[int, range](), 0
        for worker, envs in charter.workers.items():
            self._columns[worker], start = range(start, start + len(envs)), start + len(envs)
        self._asked: dict[int, asyncio.Future[Grant]] = {}
        self._holding: set[int] = set()
        self.news, self.has_news, self.in_order = NodeReport(), asyncio.Event(), asyncio.Lock()

    def take(self) -> NodeReport:
        report, self.news = self.news, NodeReport()
        self.has_news.clear()
        if report.filled:
            report.rollouts = gather(self.arena.rollouts, [c for w in report.filled for c in self._columns[w]])
        return report

    def acquire(self, worker: int) -> asyncio.Future[Grant]:
        if worker not in self._asked:  # else its predecessor's request is still on the way
            self.news.asking.append(worker)
            self.has_news.set()
        self._asked[worker] = future = asyncio.get_running_loop().create_future()
        return future

    def grant(self, worker: int, version: int | None) -> None:
        self._holding.add(worker)
        if (future := self._asked.pop(worker)).done():
            self.abandon(worker)
        else:
            future.set_result(Grant(self._columns[worker].start, version))

    def fill(self, worker: int) -> None:
        self._holding.remove(worker)
        self.news.filled.append(worker)
        self.has_news.set()

    def abandon(self, worker: int) -> None:
        if worker in self._holding:
            self._holding.remove(worker)
            self.news.abandoned.append(worker)
            self.has_news.set()

    def fault(self, fault: Fault, *, restarted: bool = False) -> None:
        self.news.faults.append((self._placed(fault), restarted))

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
    def __init__(self, context: Context, relay: _Relay) -> None:
        super().__init__(context)
        self._relay = relay

    @property
    def source(self) -> SlotSource:
        return self._relay
