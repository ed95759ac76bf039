"""The learner, as the supervisor sees it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asyncrl.collection.pool import Pool
from asyncrl.config import Config
from asyncrl.config.stored import to_yaml
from asyncrl.context import Context, SetOnce
from asyncrl.errors import Fault, RunFailed
from asyncrl.learner.messages import Prepared, Updated
from asyncrl.learner.progress import Progress
from asyncrl.process.child import Child, ChildFault
from asyncrl.process.timing import MOST_IN_A_ROW
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.directory import RunDirectory
from asyncrl.supervision import ModelProcess, model_error

if TYPE_CHECKING:
    from asyncrl.learner.service import Learner

_LEARNER_STREAMS = 2


class LearnerHandle(ModelProcess["Learner"]):
    """A replacement starts from the latest checkpoint, and `progress` goes back with it."""

    def __init__(
        self, context: Context, pool: Pool, directory: RunDirectory, on_update: Callable[[Updated], None]
    ) -> None:
        super().__init__(context, "the learner", "asyncrl.learner.service:Learner")
        self._pool, self._directory, self._on_update = pool, directory, on_update
        self.prepared: SetOnce[Prepared] = SetOnce()
        self.ready = asyncio.Event()
        self.progress = Progress()
        self.metrics: dict[str, float] = {}
        self.saved: tuple[Path, int] | None = None
        self._non_finite: list[Fault] = []
        self._turn = asyncio.Lock()
        self._update: asyncio.Future[Updated] | None = None
        self._tuned: tuple[Child[Learner], Config] | None = None
        if directory.checkpoint:
            self.progress = Progress(**directory.checkpoint.meta["progress"])
            self.saved = directory.checkpoint.path, self.progress.steps

    async def work(self, child: Child[Learner]) -> None:
        context, pool = self.context, self._pool
        spaces = (await child.during(pool.probe.get())).report.spaces
        restoring = self.prepared.value is not None
        checkpoint = await self._directory.reload() if restoring else self._directory.checkpoint
        seeds = context.seeds.at(_LEARNER_STREAMS, self.incarnation)
        path = checkpoint.path if checkpoint else None
        prepared: Prepared = await child.call(
            child.service.prepare, context.model_config, spaces, seeds, context.cores, path
        )
        if restoring:
            await self._go_back(prepared.progress, checkpoint)
        self.prepared.settle(prepared)
        plan = await child.during(pool.plan.get())
        pool.slots.ledger.published(await child.call(child.service.attach, context.children.segment, plan.arena))
        self.state = "waiting"
        self.ready.set()
        await asyncio.wait([child.lost])
        self.ready.clear()
        raise ChildFault(child.lost.result())

    async def update(self, columns: list[int]) -> None:
        """Learn from a batch. If the learner is lost meanwhile, so is the batch."""
        async with self._turn:
            child = await self._ready_child()
            self.state = "learning"
            await self._retune(child)
            self._update = future = child.call(child.service.update, columns)
            future.add_done_callback(self._record)  # also when the run is stopped with this update in flight
            await self._outcome(child, asyncio.shield(future))
        if len(self._non_finite) >= MOST_IN_A_ROW:
            outcome = f"The run ended after {MOST_IN_A_ROW} such updates in a row. None of them was kept."
            advice = "Lower algo.lr, or check the scale of the observations and rewards, and any model.encoder."
            raise RunFailed(replace(self._non_finite[0], outcome=outcome, advice=advice))

    async def save(self, meta: dict[str, Any], name: str | None = None) -> Path | Fault | None:
        """Write a checkpoint. Returns its path, the fault that prevented it, or None if the learner was lost."""
        child, config = await self._ready_child(), self.context.config
        meta = {**meta, "config": await self._directory.blocking(to_yaml, config)}
        # The metrics must reach as far as the checkpoint before it exists, or a kill would leave a gap in them.
        async with self._turn:
            if self._update is not None:
                await asyncio.wait([self._update])
            await self._directory.flush()
            call = child.call(child.service.save, self._directory.checkpoints, name, config.checkpoint.keep, meta)
        if (saved := await self._outcome(child, call)) is None:
            return None
        if isinstance(saved, Fault):
            return child.attribute(replace(saved, advice="Make room on that disk. Earlier checkpoints are intact."))
        path: Path = saved[0]
        if name is None:
            self.saved = path, saved[1].steps
            self.context.events.emit("checkpoint", path=str(path), steps=saved[1].steps)
        return path

    @property
    def unsaved_steps(self) -> int:
        return self.progress.steps - (self.saved[1] if self.saved else 0)

    def status(self) -> dict[str, Any]:
        return {**super().status(), "device": self.prepared.value and self.prepared.value.device}

    async def _retune(self, child: Child[Learner]) -> None:
        """Pass on the settings that can change in a live run, if they may have."""
        config = self.context.config
        if not self._tuned or self._tuned[0] is not child or self._tuned[1] is not config:
            self._tuned = child, config
            keys = [key for key in ("algo.lr", "algo.entropy_weight") if hasattr(config.algo, key.partition(".")[2])]
            await self._outcome(
                child, child.call(child.service.retune, {key: config.get(key) for key in (*keys, "total_steps")})
            )

    async def _ready_child(self) -> Child[Learner]:
        while not self.ready.is_set() or self.child is None or self.child.lost.done():
            self.ready.clear()
            await self.ready.wait()
        return self.child

    async def _outcome(self, child: Child[Learner], call: Awaitable[Any]) -> Any:
        try:
            return await call
        except ChildFault as error:
            if not child.lost.done():
                raise RunFailed(model_error(error.fault)) from None
            return None

    def _record(self, future: asyncio.Future[Updated]) -> None:
        if future.cancelled() or future.exception() or (updated := future.result()) is None:
            return
        assert self.child is not None
        self.state = "waiting"
        self._pool.slots.ledger.published(updated.version)
        if updated.fault:
            self._non_finite.append(self.child.attribute(updated.fault))
            if len(self._non_finite) < MOST_IN_A_ROW:
                self.context.events.fault(replace(self._non_finite[-1], outcome="That update was undone."))
            return
        self._non_finite.clear()
        for warning in updated.warnings:
            self.context.events.warning(warning)
        for message in updated.news:
            self.context.events.emit("compile", message)
        self.budget.worked()
        self.progress, self.metrics = updated.progress, updated.metrics or self.metrics
        self._on_update(updated)

    async def _go_back(self, progress: Progress, checkpoint: Checkpoint | None) -> None:
        lost, self.progress = self.progress.steps - progress.steps, progress
        self.saved = (checkpoint.path, progress.steps) if checkpoint else None
        await self._directory.rewind(progress.steps)
        source = f"the checkpoint at step {progress.steps:,}" if checkpoint else "the start, as there is no checkpoint"
        message = f"The learner was restored from {source}; {lost:,} steps were lost."
        self.context.events.emit("restored", message, steps=progress.steps, steps_lost=lost)
