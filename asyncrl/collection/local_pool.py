"""The env workers, as the supervisor sees them."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Any

from asyncrl.collection.inference.handle import InferenceHandle
from asyncrl.collection.placement import Placement, needs_timing, place, share_envs
from asyncrl.collection.pool import CollectionPlan, EnvProbe, Pool, SlotSource
from asyncrl.collection.worker.messages import Assignment, Collected
from asyncrl.context import Context
from asyncrl.envs.messages import EnvReport, EnvRules
from asyncrl.envs.supervised import SupervisedEnvs
from asyncrl.errors import ConfigError, Fault, RunFailed
from asyncrl.process import system
from asyncrl.process.child import Child, ChildFault
from asyncrl.process.children import DESCRIPTORS_PER_CHILD
from asyncrl.process.supervised import ChildStatus, Supervised

_WORKER_STREAMS = 1
_SPARE_DESCRIPTORS = 24


class LocalPool(Pool):
    """The workers of one machine, with their inference server if they have one."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.workers: list[WorkerHandle] = []
        self.most_envs_alive = 0

    @property
    def handles(self) -> list[Supervised]:
        return [*self.workers, self.inference] if self.inference else [*self.workers]

    @property
    def source(self) -> SlotSource:
        return self.slots

    def begin(self, tasks: asyncio.TaskGroup) -> None:
        count = self.context.config.workers.count
        self._grow(1 if self.context.config.is_auto("workers.count") else count, tasks)

    def place(self, sample: EnvProbe, tasks: asyncio.TaskGroup, *, gpu: bool) -> Placement:
        context = self.context
        placement = place(context.config, sample.timing, context.cores, coroutine=sample.report.coroutine, gpu=gpu)
        if placement.central:
            self.inference = InferenceHandle(self)
            tasks.create_task(self.inference.keep())
        self._grow(placement.workers, tasks)
        return placement

    async def started(self) -> None:
        for handle in self.workers:
            await handle.ready.wait()

    @property
    def envs_alive(self) -> int:
        return sum(handle.envs_alive for handle in self.workers)

    def child_statuses(self) -> list[ChildStatus]:
        return [handle.child_status() for handle in self.workers]

    def status(self) -> list[dict[str, Any]]:
        return [
            {"id": s.number, "node": None, **s.status(), "envs": len(s.envs), "steps": s.steps} for s in self.workers
        ]

    def replace_on_request(self, number: int) -> None:
        for handle in self.workers:
            if handle.number == number and handle.child:
                handle.child.dismiss(Fault("requested", "was replaced on request"))

    def _grow(self, count: int, tasks: asyncio.TaskGroup) -> None:
        check_descriptors(count - len(self.workers) + 1)  # and the learner, or the inference server
        shares = share_envs(self.context.config.env.count, count)
        for number in range(len(self.workers), count):
            self.workers.append(WorkerHandle(self, number, shares[number]))
            tasks.create_task(self.workers[-1].keep())
        for handle, envs in zip(self.workers, shares, strict=True):
            handle.envs = envs


class WorkerHandle(SupervisedEnvs):
    def __init__(self, pool: LocalPool, number: int, envs: range) -> None:
        super().__init__(pool.context, f"worker {number}", "asyncrl.collection.worker.service:Worker")
        self._pool, self.number, self.envs = pool, number, envs
        self.steps = 0
        self.ready = asyncio.Event()

    async def work(self, child: Child) -> None:
        try:
            plan = await self._start(child)
        finally:
            self._note_envs_alive()
        self.ready.set()
        while True:
            self.state = "waiting"
            grant = await child.during(self._pool.source.acquire(self.number))
            self.state = "collecting"
            while not self._report(child, await child.during(child.call(child.service.collect, *grant, self._rules()))):
                pass
            self._pool.source.fill(self.number)
            self.steps += plan.arena.steps * len(self.envs)
            self.budget.worked()

    def check_memory(self) -> None:
        limit = self.context.config.workers.max_memory_mb
        if self.child and limit and (self.memory_mb or 0) > limit and self.state in ("waiting", "collecting"):
            advice = "Look for a leak in the env, or raise workers.max_memory_mb."
            fault = Fault(
                "memory", f"went over the limit of {limit:g} MB", f"it holds {self.memory_mb:.0f} MB", advice=advice
            )
            self.child.dismiss(self.child.attribute(fault))

    async def retire(self) -> None:
        await super().retire()
        if self._pool.plan.value:
            self._pool.source.abandon(self.number)

    def explain(self, fault: Fault) -> Fault:
        started, wanted = self._pool.most_envs_alive, self.context.config.env.count
        if self.ready.is_set() or not 0 < started < int(wanted):
            return fault
        advice = f"Only {started} of {wanted} envs started. If no more can exist at once, set env.count={started}."
        if self.envs_alive == 1:
            advice += " If a process can hold only one, set workers.count to env.count."
        return replace(fault, advice=f"{advice} {fault.advice}".strip())

    async def _start(self, child: Child) -> CollectionPlan:
        context, pool = self.context, self._pool
        seeds = context.seeds.at(_WORKER_STREAMS, self.number, self.incarnation)
        report: EnvReport = await child.call(
            child.service.build, context.recipe, self.envs.start, seeds, self.incarnation
        )
        if self.number == 0 and pool.probe.value is None:
            timed = needs_timing(context.config) and not report.coroutine
            pool.probe.settle(EnvProbe(report, await child.call(child.service.probe) if timed else None))
        placement = await child.during(pool.placement.get())
        await child.call(child.service.grow, self.envs, not placement.central)
        plan = await child.during(pool.plan.get())
        spaces, rules = (await pool.probe.get()).report.spaces, self._rules()
        job = Assignment(self.envs, spaces, plan.arena, plan.model, plan.in_step, rules)
        await child.call(child.service.attach, context.children.segment, job)
        while not self._report(child, await child.call(child.service.opened)):
            pass
        return plan

    def _rules(self) -> EnvRules:
        return replace(
            EnvRules(*(getattr(self.context.config.workers, name) for name in EnvRules.__annotations__)),
            max_restarts=self.most_restarts,
        )

    def _note_envs_alive(self) -> None:
        self._pool.most_envs_alive = max(self._pool.most_envs_alive, self._pool.envs_alive)

    def _report(self, child: Child, collected: Collected) -> bool:
        for fault in collected.warnings:
            self.context.events.warning(child.attribute(fault))
        for fault in collected.recovered:
            self.restarts += 1
            self.context.events.fault(child.attribute(fault), restarted=True)
        if collected.fatal:
            self._note_envs_alive()
            raise RunFailed(self.explain(child.attribute(collected.fatal)))
        if collected.stuck:
            raise ChildFault(child.attribute(collected.stuck))
        return collected.full


def check_descriptors(children: int) -> None:
    free, limit = system.free_descriptors()
    if free < (needed := children * DESCRIPTORS_PER_CHILD + _SPARE_DESCRIPTORS):
        raise ConfigError(
            f"{children} more processes need about {needed} file descriptors, and only {free} are free of the limit "
            f"of {limit}. Raise it with `ulimit -n`, or lower workers.count."
        )
