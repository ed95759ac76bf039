"""One env worker, as the supervisor sees it."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from asyncrl.collection.placement import needs_timing
from asyncrl.collection.worker.messages import Assignment
from asyncrl.envs.messages import Answers, EnvCall, EnvFailed, EnvWarning
from asyncrl.envs.supervised import EnvGroup
from asyncrl.errors import Fault, Phase
from asyncrl.process.child import Child, ChildFault
from asyncrl.storage.layout import CALLS
from asyncrl.telemetry.status import WorkerStatus

if TYPE_CHECKING:
    from asyncrl.collection.local_pool import LocalPool
    from asyncrl.collection.worker.service import Worker

_WORKER_STREAMS = 1


class WorkerHandle(EnvGroup["Worker"]):
    def __init__(self, pool: LocalPool, number: int, envs: range) -> None:
        super().__init__(
            pool.context, f"worker {number}", "asyncrl.collection.worker.service:Worker", envs, pool.health
        )
        self._pool, self.number = pool, number
        self.steps = 0
        #: Set once all its envs have been up together.
        self.ready = asyncio.Event()
        #: While it has a slot: how many steps its envs had handed in before.
        self._handed_in: int | None = None
        self._latest_call = 0

    @property
    def known_calls(self) -> Iterable[EnvCall]:
        return self._pool.remembered.values()

    async def work(self, child: Child[Worker]) -> None:
        if self._crashed:  # only now, with its envs gone, can other workers take some
            self._pool.regroup(self, self._crashed)
            self._crashed = None
        try:
            await child.during(self._start(child))
        finally:
            self._note_envs_alive()
        self.ready.set()
        streams = (await self._pool.plan.get()).arena.shapes.streams
        while True:
            self.state = "waiting"
            slot = await child.during(self._pool.source.acquire(self.number, len(self.envs) * streams))
            if self._missed_a_call:
                return  # its replacement is built with it
            self.state = "collecting"
            self._handed_in = self._total(self._pool.arena.open_columns.handed_in)
            names = await child.during(child.call(child.service.collect, slot, self.rules))
            self._pool.note_info_names(names or ())  # a call that was interrupted gives None
            self._give_back()

    async def retire(self) -> None:
        await super().retire()
        if self._pool.plan.value and self.ready.is_set():
            self._give_back()

    def on_notice(self, notice: EnvFailed | EnvWarning) -> None:
        if not self.ready.is_set():
            self._note_envs_alive()
        super().on_notice(notice)

    async def call(self, call: EnvCall) -> Answers:
        """Make the call once the rollout in hand is finished. A process that is lost meanwhile gives no answers."""
        child = self.child
        if child is None or self.state not in ("waiting", "collecting"):
            now = time.monotonic()
            return dict.fromkeys(self.envs) if all(self.health.is_down(now, env) for env in self.envs) else {}
        if self._missed_a_call:
            self.replace_on_request()
            return {}
        self._latest_call = call.number
        try:
            return await child.during(child.call(child.service.call, call, self.rules))
        except ChildFault as error:
            if not child.lost.done():  # else `work` has met the same fault
                child.dismiss(error.fault)
            return dict.fromkeys(self.envs, error.fault) if error.fault.phase == Phase.CALL else {}

    def replace_on_request(self) -> None:
        if self.child:
            self.child.dismiss(Fault("requested", "was replaced on request"))

    def explain(self, fault: Fault) -> Fault:
        if fault.phase == Phase.CALL and not self.ready.is_set() and self._pool.remembered:
            names = ", ".join(repr(call.name) for call in self._pool.remembered.values())
            advice = (
                f"Each new env gets the calls that the run remembers: {names}. "
                f"To resume without them, delete {CALLS} from the run's directory."
            )
            return replace(fault, advice=advice)
        if fault.phase == Phase.GOAL:
            return replace(fault, advice=f"{fault.advice} To train without it, set algo.relabel_goals=false.".strip())
        started, wanted = self._pool.most_envs_alive, self.context.config.env.count
        # An env counts as started once it is built, so a failing reset shows a shortage only if another has worked.
        fits = fault.phase == Phase.BUILD or (fault.phase == Phase.RESET and self._pool.probe.value is not None)
        if self.ready.is_set() or fault.kind == "bad_data" or not fits or not 0 < started < wanted:
            return fault
        advice = f"Only {started} of {wanted} envs started. If no more can exist at once, set env.count={started}."
        if self.envs_alive == 1:
            advice += " If a process can hold only one, set workers.count to env.count."
        return replace(fault, advice=f"{advice} {fault.advice}".strip())

    def worker_status(self) -> WorkerStatus:
        return {
            "id": self.number,
            "node": None,
            **self.status(),
            "envs": len(self.envs),
            "steps": self.steps,
            "share": 0,
        }

    async def _start(self, child: Child[Worker]) -> None:
        context, pool, worker = self.context, self._pool, child.service
        await self.load(child, context.seeds.at(_WORKER_STREAMS, self.number, self.incarnation))
        if pool.probe.value is None:  # every worker that exists by now builds an env meanwhile, as that may be slow
            probe = await child.call(worker.open_first, self.envs.start)
            if self.number == 0:
                if needs_timing(context.config) and not probe.coroutine:
                    probe = replace(probe, timing=await child.call(worker.time_first))
                pool.probe.settle(probe)
        probe = await pool.probe.get()
        self.health.any_started = True
        await pool.placement.get()
        self.limit_each_env = probe.coroutine
        local, remembered = pool.inference is None, list(pool.remembered.values())
        self._latest_call = pool.latest_remembered
        await child.call(
            worker.build, self.envs, probe, self.rules, remembered, until_all_are_up=not self.ready.is_set()
        )
        if local:
            await child.call(worker.import_torch)
        plan = await pool.plan.get()
        job = Assignment(plan.arena, plan.model, plan.lockstep, plan.lineup, central=not local)
        await child.call(worker.attach, context.children.segment, job)
        self._begin_life()

    @property
    def _missed_a_call(self) -> bool:
        """Its predecessor answered a call, which was remembered only after this process had built its envs."""
        return self._latest_call < self._pool.latest_remembered

    def _give_back(self) -> None:
        """Shared memory says how much of the slot is full, so a process that has died loses none of it."""
        pool = self._pool
        assert pool.plan.value is not None
        steps = 0
        if self._handed_in is not None:
            steps = self._total(pool.arena.open_columns.handed_in) - self._handed_in
        self._handed_in = None
        self.steps += steps
        pool.source.give_back(self.number, steps // pool.plan.value.arena.steps)

    def _note_envs_alive(self) -> None:
        self._pool.most_envs_alive = max(self._pool.most_envs_alive, self._pool.envs_alive)
