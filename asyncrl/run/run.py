"""The `Run` object, which the command line, the HTTP API and embedding programs all drive."""

from __future__ import annotations

import asyncio
import os
import shlex
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncrl import checkpoints
from asyncrl.config import Config
from asyncrl.config.live import changed
from asyncrl.errors import CheckpointError, ConfigError, Fault, RunFailed
from asyncrl.process.serve import fault_from
from asyncrl.run import stored, watchdog
from asyncrl.run.best import CANDIDATE
from asyncrl.run.events import Event
from asyncrl.run.status import ENDED, snapshot
from asyncrl.run.training import Finished, Training

#: How long the learner and the envs get to save and close, once the run has been told to stop.
STOP_TIMEOUT_S = 5.0
_EVENT_BACKLOG = 10_000
_FLUSH_S = 0.5


class NotRunning(RuntimeError):
    """The request does not fit the run's state."""


class Run:
    """A live run. `asyncrl.start` makes one; use it from that event loop only."""

    def __init__(self, training: Training) -> None:
        self._training, self._context, self._directory = training, training.context, training.directory
        self._ending: str | None = None
        self._reason: str | None = None
        self._error: Fault | None = None
        self._ended_at: float | None = None
        self._stop_asked = asyncio.Event()
        self._done = asyncio.Event()
        self._past: deque[Event] = deque(maxlen=100)
        self.failure_seen = False
        self.url: str | None = None
        self.token: str | None = None
        self.listen(lambda event: None if event["event"] == "update" else self._past.append(event))

    @property
    def dir(self) -> Path:
        return self._directory.path

    @property
    def config(self) -> Config:
        return self._context.config

    @property
    def state(self) -> str:
        if self._ending:
            return self._ending if self._ended_at else "stopping"
        return "paused" if self._training.paused else "running" if self._training.slots else "starting"

    def status(self) -> dict[str, Any]:
        self.failure_seen |= self.state == "failed"
        return self.snapshot()

    def snapshot(self) -> dict[str, Any]:
        """`status`, for asyncrl's own front ends: reading it does not count as having seen a failure."""
        return snapshot(self._training, self.state, self._reason, self._error, self._ended_at)

    def listen(self, listener: Callable[[Event], None]) -> None:
        """Call `listener` with each event, on the loop. It must not block."""
        self._context.events.listeners.append(listener)

    async def events(self) -> AsyncIterator[Event]:
        """The recent events other than updates, then all new ones, up to the run's last.

        A reader that falls far behind misses the oldest; it never slows the run.
        """
        async with aclosing(self.follow()) as stream:
            async for event in stream:
                if event["event"] in ENDED:
                    await self._done.wait()
                    self.failure_seen = True
                yield event

    async def follow(self) -> AsyncGenerator[Event, None]:
        """`events`, for asyncrl's own front ends."""
        backlog, arrived = deque(self._past, _EVENT_BACKLOG), asyncio.Event()

        def listener(event: Event) -> None:
            backlog.append(event)
            arrived.set()

        self.listen(listener)
        try:
            while True:
                while backlog:
                    yield (event := backlog.popleft())
                    if event["event"] in ENDED:
                        return
                arrived.clear()
                await arrived.wait()
        finally:
            self._context.events.listeners.remove(listener)

    async def wait(self) -> dict[str, Any]:
        """The last status, once the run has ended. Raises RunFailed, or ConfigError if it could not begin."""
        await self._done.wait()
        status = self.status()
        if self._error is None:
            return status
        raise ConfigError(self._error.detail) if self.refused else RunFailed(self._error, status)

    async def stop(self) -> dict[str, Any]:
        """Checkpoint, end the run and return its last status."""
        self.request_stop()
        await self._done.wait()
        return self.snapshot()

    def request_stop(self, reason: str = "request") -> None:
        self._end("stopped", reason)
        self._stop_asked.set()

    async def pause(self) -> None:
        """Start no new rollout or update. Those under way finish."""
        self._set_paused(True)

    async def unpause(self) -> None:
        self._set_paused(False)

    async def set(self, values: Mapping[str, float | None]) -> dict[str, Any]:
        """Change settings by dotted key, all or none, and return their new values. They survive a resume."""
        self._require_live()
        # Start-up is about to settle the algorithm's settings, and would overwrite these.
        while self._training.slots is None and any(str(key).startswith("algo.") for key in values):
            await asyncio.sleep(0.05)
            self._require_live()
        before, self._context.config = self.config, changed(self.config, values)
        for key in values:
            self._directory.claim.replaced.setdefault(key, before.get(key))
        now = {key: self.config.get(key) for key in values}
        message = "; ".join(f"{key} was {before.get(key)} and is now {value}" for key, value in now.items())
        self._context.events.emit("config", f"{message}.", values=now)
        if self._training.slots is not None:  # else start-up stores them
            await self._training.store_settings()
        return now

    async def restart_worker(self, number: int) -> None:
        """Have a worker closed and replaced. That is no fault, and spends none of its restarts."""
        self._require_live()
        if not 0 <= number < len(seats := self._training.pool.seats):
            raise IndexError(f"There is no worker {number}.")
        if seats[number].state not in ("waiting", "collecting"):
            raise NotRunning(f"Worker {number} is {seats[number].state}.")
        seats[number].replace_on_request()
        self._context.events.emit("worker_restart", f"Worker {number} is being replaced on request.", worker=number)

    def history(self) -> dict[str, list[Any]]:
        """Steps, time, return and speed over the whole run, at up to a thousand of its updates."""
        return self._directory.history.columns()

    async def checkpoint(self) -> Path:
        """Write a checkpoint as soon as the learner is free, and return its path."""
        self._require_live()
        saving, ending = asyncio.create_task(self._training.save()), asyncio.create_task(self._done.wait())
        try:
            await asyncio.wait([saving, ending], return_when=asyncio.FIRST_COMPLETED)
            if not saving.done():
                raise NotRunning("The run ended before the checkpoint could be written.")
            if isinstance(saved := saving.result(), Fault):
                raise CheckpointError(saved.report())
            return saved
        finally:
            saving.cancel()
            ending.cancel()

    async def stacks(self) -> list[dict[str, Any]]:
        """Where every process of the run is now."""
        own = f"It waits for {self._training.waiting_for() or 'the pause to end'}."
        supervisor = {"who": "the supervisor", "pid": os.getpid(), "state": self.state, "phase": "", "where": ""}
        return [{**supervisor, "stack": own}, *await watchdog.stacks(self._training.seats)]

    async def announce(self, url: str, token: str) -> None:
        """Tell the owner of the directory, and nobody else, how to reach the HTTP API."""
        self.url, self.token, self._training.serves_http = url, token, True
        await self._directory.write_json(stored.HTTP, {"url": url, "token": token}, sync=False, mode=0o600)

    @property
    def refused(self) -> bool:
        """The settings turned out to be unusable before any training."""
        return self._error is not None and self._error.kind == "config" and self._training.slots is None

    async def supervise(self) -> None:
        """Drive the run from start to end. Whatever happens, everything is reaped and the outcome is recorded."""
        flusher = asyncio.create_task(self._flush_regularly())
        try:
            async with self._context.nursery:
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
                self._done.set()

    async def _train(self) -> None:
        main, stop = asyncio.create_task(self._training.run()), asyncio.create_task(self._stop_asked.wait())
        try:
            await asyncio.wait([main, stop], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the host is cancelling every task, as it shuts down
            self.request_stop("cancelled")
        main.cancel()
        stop.cancel()
        await asyncio.wait([main, stop])
        if main.cancelled():
            return self.request_stop("cancelled")
        error = main.exception()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        assert error is not None
        return self._end("finished", str(error)) if isinstance(error, Finished) else self._fail(error)

    async def _wind_down(self) -> None:
        training, learner = self._training, self._training.learner
        if self._error and self._error.kind == "stall":
            self._stop_asked.set()
        saving = asyncio.create_task(training.save_last())
        chores = [saving, *(asyncio.create_task(seat.retire()) for seat in training.seats if seat is not learner)]
        everything, patience = (
            asyncio.create_task(asyncio.wait(chores)),
            asyncio.create_task(self._run_out_of_patience()),
        )
        await asyncio.wait([everything, patience], return_when=asyncio.FIRST_COMPLETED)
        for task in (*chores, patience):
            task.cancel()
        await asyncio.wait([everything, patience])
        for chore in chores:
            if not chore.cancelled() and (error := chore.exception()):
                self._fail(error)
        if lost := learner.unsaved_steps:
            kept = f"The last checkpoint is from step {learner.saved[1]:,}" if learner.saved else "There is none"
            message = f"The learner wrote no closing checkpoint. {kept}, so {lost:,} steps were lost."
            self._context.events.emit("unsaved", message, steps_lost=lost)
            if self._ending == "finished":  # a result that was never saved is no result
                cause = learner.child.lost.result() if learner.child and learner.child.lost.done() else None
                self._fail(RunFailed(replace(cause or Fault("crash", "was not saved"), outcome=message)))

    async def _run_out_of_patience(self) -> None:
        await self._stop_asked.wait()
        await asyncio.sleep(STOP_TIMEOUT_S)

    async def _conclude(self) -> None:
        directory = self._directory
        for seat in self._training.seats:
            seat.state = "stopped"
        self._ending = self._ending or "stopped"
        if self._error and self._training.learner.saved and not self.refused:
            resume = f"To continue from the last checkpoint: asyncrl run --resume --dir {shlex.quote(str(self.dir))}"
            self._error = replace(self._error, advice=f"{self._error.advice}\n{resume}".strip())
        ended_at = time.monotonic()
        status = snapshot(self._training, self._ending, self._reason, self._error, ended_at)
        details = self._error.to_json() if self._error else {}
        self._context.events.emit(self._ending, **details, reason=self._reason, steps=status["steps"])
        await directory.flush()
        if not self.refused:
            await directory.write_json(stored.SUMMARY, status)
        for name in (stored.STATUS, stored.HTTP, f"{checkpoints.FOLDER}/{CANDIDATE}"):
            await directory.remove(name)
        self._ended_at = ended_at

    async def _flush_regularly(self) -> None:
        while True:
            await self._directory.write_json(stored.STATUS, self.snapshot(), sync=False)
            await self._directory.flush()
            await asyncio.sleep(_FLUSH_S)

    def _end(self, state: str, reason: str) -> None:
        if self._ending is None:
            self._ending, self._reason = state, reason
            self._context.events.emit("stopping", reason=reason)

    def _fail(self, error: BaseException) -> None:
        """Only the first failure is the error. Later ones are its consequences."""
        if self._error is None:
            fault = error.fault if isinstance(error, RunFailed) else fault_from(error, None, None)
            self._error = fault.scrubbed(self._context.events.redact)
            self._ending, self._reason = "failed", fault.kind

    def _set_paused(self, paused: bool) -> None:
        self._require_live()
        if paused != self._training.paused:
            self._training.set_paused(paused)
            self._context.events.emit("paused" if paused else "unpaused")

    def _require_live(self) -> None:
        if self._ending:
            raise NotRunning(f"The run is {self.state}.")
