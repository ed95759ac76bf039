"""The main loop, and the tasks that run beside it."""

import asyncio
import math
import time
from dataclasses import replace
from pathlib import Path

from asyncrl.collection.pool import Pool
from asyncrl.collection.slots import Slots
from asyncrl.context import Context
from asyncrl.errors import Fault
from asyncrl.evaluation.best import BestKeeper
from asyncrl.learner.handle import LearnerHandle
from asyncrl.learner.messages import Purpose, Updated
from asyncrl.process.supervised import ChildStatus, Supervised, watch_memory
from asyncrl.run.startup import Startup
from asyncrl.run.watchdog import blocks_training, stall_timeout, watch_for_outage, watch_for_stall
from asyncrl.storage import layout
from asyncrl.storage.directory import RunDirectory
from asyncrl.telemetry.bottleneck import TimeSplit
from asyncrl.telemetry.rates import Clock
from asyncrl.telemetry.status import Stack
from asyncrl.units import duration

_TICK_S = 0.1
_EDIT_POLL_S = 2.0


class Finished(Exception):
    """One of the run's goals was reached. Raised to end all of its tasks."""


class Training:
    def __init__(self, context: Context, directory: RunDirectory, pool: Pool) -> None:
        self.context, self.directory = context, directory
        self.pool = pool
        self.learner = LearnerHandle(context, self.pool, directory, self._log_update, self._counters)
        self.startup = Startup(context, self.pool, self.learner)
        self.best = BestKeeper(context, directory, self.learner) if context.config.eval.every_steps else None
        saved = directory.checkpoint.meta if directory.checkpoint else {}
        self.clock = Clock(time.monotonic(), saved.get("elapsed_s", 0.0))
        context.events.restarts = saved.get("restarts", 0)
        context.events.episodes_cut = saved.get("episodes_cut", 0)
        self.slots: Slots | None = None
        self.paused = False
        self.serves_http = False
        self.time_split = TimeSplit()

    @property
    def handles(self) -> list[Supervised]:
        return [*self.pool.handles, self.learner, *(self.best.evaluators.handles if self.best else [])]

    async def run(self) -> None:
        """Never returns: ends with a group that holds `Finished`, or the first failure."""
        async with asyncio.TaskGroup() as tasks:
            out_of_time = tasks.create_task(self._watch_time())
            tasks.create_task(self._watch_code())
            tasks.create_task(watch_memory(self.context.children, lambda: self.handles))
            self.pool.remembered = {call.key: call for call in await self.directory.stored_calls()}
            slots = await self.startup.run(tasks)
            if self.best:
                await self.best.evaluators.accompany(tasks, (await self.pool.probe.get()).spaces)
            await self._begin(slots)
            tasks.create_task(watch_for_stall(self.context, self.child_statuses, self.stacks, self._stalled_on))
            tasks.create_task(watch_for_outage(self.context, self.pool, self._save_now))
            tasks.create_task(self._save_regularly())
            tasks.create_task(self._sample_time())
            if self.best:
                tasks.create_task(self.best.evaluate_regularly())

            learning = tasks.create_task(self._learn(slots))
            await asyncio.wait([learning, out_of_time], return_when=asyncio.FIRST_COMPLETED)
            goal = learning.result() if learning.done() else "max_time_s"
            learning.cancel()
            slots.set_open(False)
            if self.best:
                self.learner.drop_update()
                await self._save_now()  # the evaluation may outlast the job's own time limit
                await self.best.evaluate()
            raise Finished(goal)

    async def _learn(self, slots: Slots) -> str:
        while not (goal := self._goal_reached()):
            columns = await slots.next_batch(self._batches_left())
            await self.learner.update(columns)
            slots.release(columns)
        return goal

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.clock.mark(time.monotonic(), None)
        if self.slots:
            self.slots.set_open(not paused)

    async def save(self, purpose: Purpose) -> Path | Fault:
        while (saved := await self.learner.save(purpose)) is None:
            pass  # the learner was lost; its replacement is asked
        return saved

    async def save_last(self) -> None:
        if self.slots:
            await self.learner.close()

    async def store_settings(self) -> None:
        await self.directory.record(self.startup.chosen | self.derived_settings())

    def derived_settings(self) -> dict[str, float | bool]:
        """The values of those settings that stay `auto` because they follow other things."""
        config = self.context.config
        derived = {"stall_timeout_s": stall_timeout(config), "http.enabled": self.serves_http}
        return {key: value for key, value in derived.items() if config.is_auto(key)}

    def waiting_for(self) -> str | None:
        """Who holds the run up at this moment, or None during a pause."""
        learner, workers = self.learner.child_status(), self.pool.child_statuses()
        if self.slots is None:
            if self.pool.probe.value is None:
                return f"the first env: {workers[0].doing}" if workers else "processes to start"
            if self.best and self.best.evaluators.to_check:
                return f"the evaluation env: {self.best.evaluators.handles[0].child_status().doing}"
            sizes = [worker["envs"] for worker in self.pool.status()]
            late = [w for w, size in zip(workers, sizes, strict=True) if w.state != "waiting" and w.envs_alive < size]
            if late and (self.learner.prepared.value or late[0].reading):
                return f"envs, {sum(w.envs_alive for w in workers)} of {sum(sizes)} built: {late[0].doing}"
            return "workers to load the policy" if self.learner.prepared.value else f"the model: {learner.doing}"
        if self.paused:
            return None
        if (outage := self.pool.outage()) and blocks_training(self.context, self.pool, outage):
            cause = self.context.events.redact(outage.cause.detail or outage.cause.action).partition("\n")[0]
            return f"the envs, of which {outage.envs_down} have been down for {duration(outage.since_s)}: {cause}"
        if learner.state != "waiting":
            moving = learner.state == "learning" and learner.reading and learner.still_s < 2
            return "the learner's update" if moving else f"an update: {learner.doing}"
        busy = [child_status for child_status in self.child_statuses() if child_status.state != "waiting"]
        slow = self.time_split.stragglers.slowest()
        last = max(busy, key=lambda child: (int(child.still_s), child.name == slow, child.still_s), default=None)
        return f"rollouts: {last.doing}" if last else "rollouts"

    def child_statuses(self) -> list[ChildStatus]:
        others = (self.learner, self.pool.inference, *(self.best.evaluators.handles if self.best else []))
        return [*self.pool.child_statuses(), *(handle.child_status() for handle in others if handle)]

    async def stacks(self) -> list[Stack]:
        local = asyncio.gather(*(handle.stack() for handle in self.handles))
        elsewhere, here = await asyncio.gather(self.pool.stacks_elsewhere(), local)
        return elsewhere + here

    async def _begin(self, slots: Slots) -> None:
        """Only now, with the settings proven, is a resumed run's directory changed."""
        steps = self.learner.progress.steps
        await self.directory.remove(layout.SUMMARY)
        await self.directory.rewind(steps)
        if not self.directory.locked.fresh:
            await self.directory.announce_resume(self.startup.chosen)
        if source := self.directory.locked.source:
            message = f"Starting from the weights of step {source.steps:,} in {source.path}."
            self.context.events.emit("init_from", message, path=str(source.path), source_steps=source.steps)
        stored_config = None
        while stored_config is not self.context.config:  # it may be changed while it is being written
            stored_config = self.context.config
            await self.store_settings()
        self.slots = slots
        self.clock.mark(time.monotonic(), steps)
        self.context.events.emit("started", **self.startup.summary, steps=steps, seed=self.context.config.seed)
        slots.set_open(not self.paused)

    def _batches_left(self) -> int:
        config = self.context.config
        batch = self.pool.slots.ledger.batch * config.algo.rollout_steps
        return math.ceil((config.total_steps - self.learner.progress.steps) / batch)

    def _stalled_on(self) -> str | None:
        """An outage has a deadline of its own."""
        return None if blocks_training(self.context, self.pool, self.pool.outage()) else self.waiting_for()

    def _goal_reached(self) -> str | None:
        config, progress = self.context.config, self.learner.progress
        if progress.steps >= config.total_steps:
            return "total_steps"
        target, mean = config.stop_at_return, progress.return_mean
        if target is not None and mean is not None and progress.every_env_finished and mean >= target:
            return "stop_at_return"
        return None

    async def _watch_time(self) -> None:
        while (limit := self.context.config.max_time_s) is None or time.monotonic() - self.clock.started < limit:
            await asyncio.sleep(_TICK_S)
        if self.slots is None:
            raise Finished("max_time_s")

    async def _watch_code(self) -> None:
        code, told = self.context.recipe.code, set[str]()
        while code.files:
            await asyncio.sleep(_EDIT_POLL_S)
            for path in sorted(set(await self.directory.blocking(code.edited)) - told):
                told.add(path)
                message = f"{path} has changed. This run keeps the version it began with; a resume uses the new one."
                self.context.events.emit("code_changed", message, path=path)

    async def _sample_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S / 2)
            if not self.paused:
                self.time_split.observe(
                    self.pool.child_statuses(), self.pool.status(), self.learner.state == "learning"
                )

    async def _save_regularly(self) -> None:
        last = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_S)
            if self.learner.unsaved_steps and time.monotonic() - last >= self.context.config.checkpoint.every_s:
                await self._save_now()
                last = time.monotonic()

    async def _save_now(self) -> None:
        if self.learner.unsaved_steps and isinstance(saved := await self.save("periodic"), Fault):
            self.context.events.fault(replace(saved, outcome="The run goes on, and will try again."))

    def _counters(self) -> dict[str, float]:
        return {
            "elapsed_s": self.clock.elapsed_s(time.monotonic()),
            "restarts": self.context.events.restarts,
            "episodes_cut": self.context.events.episodes_cut,
        }

    def _log_update(self, updated: Updated) -> None:
        progress, now = updated.progress, time.monotonic()
        self.clock.mark(now, progress.steps)
        if not updated.metrics:
            return
        row = {
            "steps": progress.steps,
            "updates": progress.updates,
            "episodes": progress.episodes,
            "elapsed_s": round(self.clock.elapsed_s(now), 4),
            "steps_per_s": round(self.clock.recent_rate(now), 1),
            "return_mean": progress.return_mean,
            "length_mean": progress.length_mean,
            "policy_version": updated.version,
        }
        taken = {*row, "time", "event"}
        metrics = {f"algo/{name}" if name in taken else name: value for name, value in updated.metrics.items()}
        self.context.events.emit("update", **row, **metrics)
