"""A run from start to end: how it ends, what is saved then, and the record of the outcome."""

import asyncio
import time
from dataclasses import replace
from typing import Any

from asyncrl.errors import Fault, RunFailed
from asyncrl.process.serve import first_error, first_fault
from asyncrl.process.system import quote
from asyncrl.run.status import snapshot
from asyncrl.run.training import Finished, Training
from asyncrl.storage import layout
from asyncrl.telemetry.status import State

#: How long the learner and the envs get once the run has been told to stop. Writing a checkpoint does not count.
STOP_TIMEOUT_S = 5.0
_FLUSH_S = 0.5
_TICK_S = 0.1


class Lifetime:
    """`ending` is the state that the run will end in, from the moment that is decided."""

    def __init__(self, training: Training) -> None:
        self._training, self._context, self._directory = training, training.context, training.directory
        self.ending: State | None = None
        self._reason: str | None = None
        self.error: Fault | None = None
        self._ended_at: float | None = None
        self._stop_asked = asyncio.Event()
        self.done = asyncio.Event()

    @property
    def state(self) -> State:
        if self.ending:
            return self.ending if self._ended_at else "stopping"
        return "paused" if self._training.paused else "running" if self._training.slots else "starting"

    def snapshot(self) -> dict[str, Any]:
        return dict(snapshot(self._training, self.state, self._reason, self.error, self._ended_at))

    def request_stop(self, reason: str = "request") -> None:
        self._end("stopped", reason)
        self._stop_asked.set()

    @property
    def refused(self) -> bool:
        """The settings turned out to be unusable before any training."""
        return self.error is not None and self.error.kind == "config" and self._training.slots is None

    async def run(self) -> None:
        """Drive the run from start to end. Whatever happens, everything is reaped and the outcome is recorded."""
        flusher = asyncio.create_task(self._flush_regularly())
        try:
            async with self._context.children:
                await self._train()
                await self._wind_down()
        except Exception as error:
            self._fail(error)
        finally:
            flusher.cancel()
            await asyncio.wait([flusher])
            try:
                await self._conclude()
            finally:
                self.done.set()

    async def _train(self) -> None:
        main, stop = asyncio.create_task(self._training.run()), asyncio.create_task(self._stop_asked.wait())
        try:
            await asyncio.wait([main, stop], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the host is cancelling every task, as it shuts down
            self.request_stop("cancelled")
        main.cancel()
        stop.cancel()
        await asyncio.wait([main, stop])
        if main.cancelled() or (group := main.exception()) is None:
            return self.request_stop("cancelled")
        error = first_error(group)
        return self._end("finished", str(error)) if isinstance(error, Finished) else self._fail(error)

    async def _wind_down(self) -> None:
        training, learner = self._training, self._training.learner
        if self.error and self.error.kind == "stall":
            self._stop_asked.set()
        saving = asyncio.create_task(training.save_last())
        chores = [
            saving,
            *(asyncio.create_task(handle.retire()) for handle in training.handles if handle is not learner),
        ]
        everything = asyncio.create_task(asyncio.wait(chores))
        patience = asyncio.create_task(self._run_out_of_patience())
        await asyncio.wait([everything, patience], return_when=asyncio.FIRST_COMPLETED)
        for task in (*chores, patience):
            task.cancel()
        await asyncio.wait([everything, patience])
        for chore in chores:
            if not chore.cancelled() and (error := chore.exception()):
                self._fail(error)
        if learner.unsaved_steps:
            self._report_loss()

    def _report_loss(self) -> None:
        """Finished updates that are in no checkpoint fail the run, however it was meant to end."""
        learner = self._training.learner
        kept = f"The last checkpoint is from step {learner.saved[1]:,}" if learner.saved else "There is none"
        message = f"The learner wrote no closing checkpoint. {kept}, so {learner.unsaved_steps:,} steps were lost."
        self._context.events.emit("unsaved", message, steps_lost=learner.unsaved_steps)
        self._fail(RunFailed(self._cause_of_loss))
        assert self.error is not None
        self.error = replace(self.error, outcome=f"{self.error.outcome} {message}".strip())

    @property
    def _cause_of_loss(self) -> Fault:
        learner = self._training.learner
        if not learner.ready.is_set():
            return Fault("crash", "was being replaced after a fault when the run ended", who=learner.name)
        assert learner.child is not None
        if learner.child.lost.done():
            return learner.child.lost.result()
        action = f"did not answer the request to save within {STOP_TIMEOUT_S:g} s"
        return learner.child.attribute(Fault("hang", action, phase=learner.child.heartbeat.read().phase))

    async def _run_out_of_patience(self) -> None:
        """A checkpoint that is being written has `learner.timeout_s`, like any other call to the learner."""
        await self._stop_asked.wait()
        waited_s = 0.0
        while waited_s < STOP_TIMEOUT_S or self._training.learner.writing:
            await asyncio.sleep(_TICK_S)
            waited_s += 0 if self._training.learner.writing else _TICK_S

    async def _conclude(self) -> None:
        directory = self._directory
        await directory.flush()  # which notices if it has been moved
        for handle in self._training.handles:
            handle.state = "stopped"
        self.ending = self.ending or "stopped"
        if self.error and self._training.learner.saved and not self.refused:
            resume = f"To continue from the last checkpoint: asyncrl run --resume --dir {quote(str(directory.path))}"
            self.error = replace(self.error, advice=f"{self.error.advice}\n{resume}".strip())
        ended_at = time.monotonic()
        status = snapshot(self._training, self.ending, self._reason, self.error, ended_at)
        details = dict(self.error.to_json()) if self.error else {}
        self._context.events.emit(self.ending, **details, reason=self._reason, steps=status["steps"])
        await directory.conclude(None if self.refused else dict(status))
        self._ended_at = ended_at

    async def _flush_regularly(self) -> None:
        while True:
            await self._directory.write_json(layout.STATUS, self.snapshot(), sync=False)
            await self._directory.flush()
            await asyncio.sleep(_FLUSH_S)

    def _end(self, state: State, reason: str) -> None:
        if self.ending is None:
            self.ending, self._reason = state, reason
            self._context.events.emit("stopping", reason=reason)

    def _fail(self, error: BaseException) -> None:
        """Only the first failure is the error. Later ones are its consequences."""
        if self.error is None:
            fault = first_fault(error)
            self.error = fault.scrubbed(self._context.events.redact)
            self.ending, self._reason = "failed", fault.kind
