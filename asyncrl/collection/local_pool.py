"""The env workers of one machine, with their inference server if they have one."""

import asyncio
import time

from asyncrl.collection.inference.handle import InferenceHandle
from asyncrl.collection.placement import (
    Placement,
    most_workers,
    place,
    regroup,
    share_envs,
    split,
)
from asyncrl.collection.pool import CollectionPlan, Pool, SlotSource
from asyncrl.collection.worker.handle import WorkerHandle
from asyncrl.context import Context
from asyncrl.envs.health import EnvHealth, Outage, WorkerLife
from asyncrl.envs.messages import Answers, EnvCall, EnvProbe
from asyncrl.errors import ConfigError
from asyncrl.process import system
from asyncrl.process.children import DESCRIPTORS_PER_CHILD
from asyncrl.process.supervised import ChildStatus, Supervised
from asyncrl.rollout.arena import Arena
from asyncrl.telemetry.status import WorkerStatus

_SPARE_DESCRIPTORS = 24


class LocalPool(Pool):
    #: Set when `plan` is settled.
    arena: Arena

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.workers: list[WorkerHandle] = []
        self.health = EnvHealth(context.config.env.count)
        self.most_envs_alive = 0
        self._crashes = 0

    @property
    def handles(self) -> list[Supervised]:
        return [*self.workers, self.inference] if self.inference else [*self.workers]

    @property
    def source(self) -> SlotSource:
        return self.slots

    @property
    def envs_alive(self) -> int:
        return sum(worker.envs_alive for worker in self.workers)

    def begin(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks, config = tasks, self.context.config
        self._grow(1 if config.is_auto("workers.count") else config.workers.count)

    def place(self, probe: EnvProbe, *, gpu: bool) -> Placement:
        placement = place(self.context.config, probe.timing, self.context.cores, coroutine=probe.coroutine, gpu=gpu)
        if placement.central:
            self._start_inference()
        self._grow(placement.workers)
        return placement

    def adopt(self, plan: CollectionPlan) -> None:
        self.arena = plan.arena.open(self.context.children.segment.map())
        self.health.steps, self.health.episodes = self.arena.open_columns.steps, self.arena.open_columns.episodes
        self.context.children.on_close.append(self._release_memory)
        super().adopt(plan)

    def _release_memory(self) -> None:
        """Keep the last counts, and let go of the shared memory with its descriptor."""
        self.health.steps, self.health.episodes = self.health.steps.copy(), self.health.episodes.copy()
        del self.arena

    async def started(self) -> None:
        for worker in self.workers:
            await worker.ready.wait()

    def child_statuses(self) -> list[ChildStatus]:
        return [worker.child_status() for worker in self.workers]

    def status(self) -> list[WorkerStatus]:
        return [worker.worker_status() for worker in self.workers]

    def outage(self) -> Outage | None:
        return self.health.outage(time.monotonic())

    def replace_on_request(self, number: int) -> None:
        for worker in self.workers:
            if worker.number == number:
                worker.replace_on_request()

    def regroup(self, worker: WorkerHandle, life: WorkerLife) -> None:
        """The worker's last process was lost in an env's call. Where that recurs, make the next loss cheaper."""
        self._crashes += 1
        placement, plan = self.placement.value, self.plan.value
        if placement is None or plan is None or plan.lockstep:
            return
        envs = sum(len(each.envs) for each in self.workers)
        had_server = self.inference is not None
        parts, central = regroup(placement, life, self._crashes, envs, self.context.cores, central=had_server)
        if not has_descriptors_for(parts):
            return
        if central and not had_server:
            self._start_inference()
            message = "Workers keep crashing, so replacements use central inference, which lets them start sooner."
            self.context.events.emit("regrouped", message)
        if parts == 1 or len(self.workers) >= most_workers(self.context.cores, central=central):
            return
        (first, *others), message = split(worker.name, worker.envs, parts, life.culprit)
        self.context.events.emit("regrouped", message, worker=worker.number)
        worker.envs = first
        for share in others:
            self._start_worker(self._number_for(share), share).ready.set()

    async def ask(self, call: EnvCall, envs: set[int]) -> Answers:
        asked = (worker.call(call) for worker in self.workers if not envs.isdisjoint(worker.envs))
        return {index: answer for answers in await asyncio.gather(*asked) for index, answer in answers.items()}

    def _number_for(self, envs: range) -> int:
        return len(self.workers)

    def _grow(self, count: int) -> None:
        check_descriptors(count - len(self.workers) + 1)  # and the learner, or the inference server
        shares = share_envs(self.context.config.env.count, count)
        for number in range(len(self.workers), count):
            self._start_worker(number, shares[number])
        for worker, envs in zip(self.workers, shares, strict=True):
            worker.envs = envs

    def _start_worker(self, number: int, envs: range) -> WorkerHandle:
        self.workers.append(worker := WorkerHandle(self, number, envs))
        self._supervise(worker)
        return worker

    def _start_inference(self) -> None:
        self.inference = InferenceHandle(self)
        self._supervise(self.inference)

    def _supervise(self, handle: Supervised) -> None:
        self._tasks.create_task(handle.supervise())


def has_descriptors_for(children: int) -> bool:
    return system.free_descriptors()[0] >= children * DESCRIPTORS_PER_CHILD + _SPARE_DESCRIPTORS


def check_descriptors(children: int) -> None:
    free, limit = system.free_descriptors()
    if free < (needed := children * DESCRIPTORS_PER_CHILD + _SPARE_DESCRIPTORS):
        raise ConfigError(
            f"{children} more processes need about {needed} file descriptors, and only {free} are free of the limit "
            f"of {limit}. Raise it with `ulimit -n`, or lower workers.count."
        )
