"""The learner, as the supervisor sees it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asyncrl.collection.pool import Pool
from asyncrl.config import Config
from asyncrl.context import Context, SetOnce
from asyncrl.errors import Fault, Phase, RunFailed
from asyncrl.learner.messages import Prepared, Purpose, ReplayRestored, SaveTerms, Updated
from asyncrl.learner.progress import Progress
from asyncrl.process.child import Child, ChildFault
from asyncrl.process.timing import MOST_IN_A_ROW
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.directory import RunDirectory
from asyncrl.supervision import ModelProcess, model_error
from asyncrl.telemetry.infos import with_names
from asyncrl.telemetry.status import LearnerStatus

if TYPE_CHECKING:
    from asyncrl.learner.service import Learner

_LEARNER_STREAMS = 2
_RESCUE_POLL_S = 0.25


class LearnerHandle(ModelProcess["Learner"]):
    """A replacement starts from the latest checkpoint, and `progress` goes back with it."""

    def __init__(
        self,
        context: Context,
        pool: Pool,
        directory: RunDirectory,
        on_update: Callable[[Updated], None],
        counters: Callable[[], dict[str, float]],
    ) -> None:
        """`counters` gives those of the run's counters that the supervisor keeps, for a checkpoint."""
        super().__init__(context, "the learner", "asyncrl.learner.service:Learner")
        self._pool, self._directory, self._on_update = pool, directory, on_update
        self._counters = counters
        self.prepared: SetOnce[Prepared] = SetOnce()
        self.ready = asyncio.Event()
        self.progress = Progress()
        self.metrics: dict[str, float] = {}
        self._saved: tuple[str, int] | None = None
        self._restored_steps = 0
        self._closed = False
        self._non_finite: list[Fault] = []
        self._turn = asyncio.Lock()
        self._update: asyncio.Future[Updated] | None = None
        self._tuned: tuple[Child[Learner], Config] | None = None
        if directory.checkpoint:
            self.progress = Progress.read(directory.checkpoint.meta)
            self._saved = directory.checkpoint.path.name, self.progress.steps

    @property
    def saved(self) -> tuple[Path, int] | None:
        """The path and the steps of the latest checkpoint."""
        return self._saved and (self._directory.checkpoints / self._saved[0], self._saved[1])

    @property
    def writing(self) -> bool:
        reading = self.child_status().reading
        return reading is not None and reading.phase == Phase.SAVE

    async def work(self, child: Child[Learner]) -> None:
        context, pool = self.context, self._pool
        spaces = (await child.during(pool.probe.get())).spaces
        restoring = self.prepared.value is not None
        checkpoint = await self._directory.reload() if restoring else self._directory.checkpoint
        seeds = context.seeds.at(_LEARNER_STREAMS, self.incarnation)
        path = checkpoint.path if checkpoint else None
        progress = Progress.read(checkpoint.meta) if checkpoint else Progress()
        if other_env := checkpoint is not None and await self._directory.is_other_env(checkpoint):
            progress = progress.without_scores()
        source = None if checkpoint else self._directory.locked.source
        prepared: Prepared = await child.call(
            child.service.prepare, context.model_config, spaces, seeds, context.cores, path, progress, source
        )
        await child.call(child.service.restore_replays, self._directory.path, progress.steps, other_env)
        self._restored_steps = progress.steps
        if restoring:
            await self._go_back(progress, checkpoint)
        self.progress = progress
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
            await asyncio.wait([future])  # asyncio.shield would then log the learner's end as an unhandled error
            await self._outcome(child, future)
        if len(self._non_finite) >= MOST_IN_A_ROW:
            outcome = f"The run ended after {MOST_IN_A_ROW} such updates in a row. None of them was kept."
            advice = "Lower algo.lr, or check the scale of the observations and rewards, and any model.encoder."
            raise RunFailed(replace(self._non_finite[0], outcome=outcome, advice=advice))

    async def save(self, purpose: Purpose) -> Path | Fault | None:
        """Write a checkpoint. Returns its path, the fault that prevented it, or None if the learner was lost."""
        child = await self._ready_child()
        async with self._turn:
            if self._update is not None:
                await asyncio.wait([self._update])
            # The metrics must reach as far as the checkpoint before it exists, or a kill would leave a gap in them.
            await self._directory.flush()
            await self._instruct(child)
            call = child.call(child.service.save, purpose)
        if (saved := await self._outcome(child, call)) is None:
            return None
        if isinstance(saved, Fault):
            return child.attribute(replace(saved, advice="Make room on that disk. The latest checkpoint is intact."))
        path: Path = saved[0]
        if purpose != "candidate":
            self._note_saved(*saved)
            await self._directory.consider_peak()
        return path

    def drop_update(self) -> None:
        """Have the learner undo the update in hand, if there is one, at the end of its current gradient step."""
        if self.child is not None:
            self.child.interrupt()

    async def close(self) -> None:
        """Write the closing checkpoint. With the handles no longer kept, a learner that is not there will not come."""
        if (child := self.child) is None or child.lost.done() or not self.ready.is_set():
            return
        self.drop_update()
        saving, rescue = asyncio.create_task(self.save("closing")), asyncio.create_task(self._await_rescue())
        try:
            await asyncio.wait([saving, rescue], return_when=asyncio.FIRST_COMPLETED)
        finally:
            saving.cancel()
            rescue.cancel()
            await asyncio.wait([saving, rescue])
        if saving.cancelled():
            return
        with contextlib.suppress(ChildFault):
            await child.call(child.service.close)
        if isinstance(saved := saving.result(), Fault) and self.unsaved_steps:
            raise RunFailed(saved)

    @property
    def unsaved_steps(self) -> int:
        return self.progress.steps - (self.saved[1] if self.saved else 0)

    def on_notice(self, notice: ReplayRestored | Fault) -> None:
        if isinstance(notice, Fault):
            self.context.events.warning(notice)
        else:
            self.context.events.emit("replay_restored", notice.message, policy=notice.policy, replay_steps=notice.steps)

    def status(self) -> LearnerStatus:
        return {**super().status(), "device": self.prepared.value.device if self.prepared.value else None}

    async def _retune(self, child: Child[Learner]) -> None:
        """Pass on the settings that can change in a live run, if they may have."""
        config = self.context.config
        if not self._tuned or self._tuned[0] is not child or self._tuned[1] is not config:
            self._tuned = child, config
            keys = [key for key in ("algo.lr", "algo.entropy_weight") if hasattr(config.algo, key.partition(".")[2])]
            await self._outcome(
                child, child.call(child.service.retune, {key: config.get(key) for key in (*keys, "total_steps")})
            )
            await self._instruct(child)

    async def _instruct(self, child: Child[Learner]) -> None:
        """Tell the learner how to save, so that it can do so unasked when a stop finds it in a long gradient step."""
        meta = {**await self._directory.describe(), **self._counters()}
        terms = SaveTerms(self._directory.path, self.context.config.checkpoint.keep, meta)
        if fault := await self._outcome(child, child.call(child.service.instruct, terms)):
            self.context.events.fault(replace(child.attribute(fault), advice="Make room on that disk."))

    async def _await_rescue(self) -> None:
        """Return once the learner has, by itself, saved the state before the update that it is stuck in."""
        while True:
            await asyncio.sleep(_RESCUE_POLL_S)
            steps = self.progress.steps
            path = checkpoints.path_for(self._directory.checkpoints, steps)
            written = await self._directory.blocking(path.exists) and not self.writing
            stuck = self._update is not None and not self._update.done()
            if stuck and written and steps == self.progress.steps:
                self._closed = True  # should that update finish after all, it is not part of the run
                return self._note_saved(path, steps)

    def _note_saved(self, path: Path, steps: int) -> None:
        self._saved = path.name, steps
        self.context.events.emit("checkpoint", path=str(path), steps=steps)
        if steps > self._restored_steps:  # progress that no fault can take back
            for handle in (self, *self._pool.handles):
                if isinstance(handle, ModelProcess):
                    handle.budget.renew()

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
        if future.cancelled() or future.exception() or self._closed or (updated := future.result()) is None:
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
            self.context.events.warning(with_names(warning, self._pool.info_names))
        for message in updated.news:
            self.context.events.emit("compile", message)
        self.budget.worked()
        self.progress, self.metrics = updated.progress, updated.metrics or self.metrics
        self._on_update(updated)

    async def _go_back(self, progress: Progress, checkpoint: Checkpoint | None) -> None:
        lost, self.progress = self.progress.steps - progress.steps, progress
        self._saved = (checkpoint.path.name, progress.steps) if checkpoint else None
        await self._directory.rewind(progress.steps)
        source = f"the checkpoint at step {progress.steps:,}" if checkpoint else "the start, as there is no checkpoint"
        message = f"The learner was restored from {source}; {lost:,} steps were lost."
        self.context.events.emit("restored", message, steps=progress.steps, steps_lost=lost)
