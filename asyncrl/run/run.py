"""The `Run` object, which the command line, the HTTP API and embedding programs all drive."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any

from asyncrl.config import Config
from asyncrl.config.changes import flatten
from asyncrl.config.live import changed
from asyncrl.config.stored import to_plain
from asyncrl.errors import CheckpointError, ConfigError, Fault, NotRunning, RunFailed
from asyncrl.run.calls import Calls
from asyncrl.run.lifetime import Lifetime
from asyncrl.run.training import Training
from asyncrl.storage import layout
from asyncrl.telemetry.events import Event
from asyncrl.telemetry.status import ENDED

_EVENT_BACKLOG = 10_000


class Run:
    """A live run. `asyncrl.start` makes one; use it from that event loop only."""

    def __init__(self, training: Training) -> None:
        self._training, self._context, self._directory = training, training.context, training.directory
        #: For asyncrl's own front ends. A status read from it does not count as having seen a failure.
        self.lifetime = Lifetime(training)
        self._past: deque[Event] = deque(maxlen=100)
        self._calls = Calls(training, self.lifetime)
        self.failure_seen = False
        self.url: str | None = None
        self.token: str | None = None
        self.listen(lambda event: None if event["event"] == "update" else self._past.append(event))

    @property
    def dir(self) -> Path:
        return self._directory.path

    @property
    def config(self) -> Config:
        """From the `started` event on, no value in it is `auto`."""
        config = self._context.config
        return config if self._training.slots is None else config.filled(self._training.derived_settings())

    def settings(self) -> dict[str, Any]:
        """`config` by dotted key, as plain values with no secret among them, for an experiment tracker."""
        return flatten(to_plain(self.config))

    @property
    def state(self) -> str:
        return self.lifetime.state

    def status(self) -> dict[str, Any]:
        self.failure_seen |= self.state == "failed"
        return self.lifetime.snapshot()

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
                    await self.lifetime.done.wait()
                    self.failure_seen = True
                yield event

    async def follow(self) -> AsyncGenerator[Event]:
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
        await self.lifetime.done.wait()
        status = self.status()
        if (error := self.lifetime.error) is None:
            return status
        raise ConfigError(error.detail) if self.lifetime.refused else RunFailed(error, status)

    async def stop(self) -> dict[str, Any]:
        """Checkpoint, end the run and return its last status."""
        self.lifetime.request_stop()
        await self.lifetime.done.wait()
        return self.lifetime.snapshot()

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
        before = self._context.config
        self._context.config = changed(before, values)
        for key in values:
            self._directory.locked.replaced.setdefault(key, before.get(key))
        now = {key: self._context.config.get(key) for key in values}
        message = "; ".join(f"{key} was {before.get(key)} and is now {value}" for key, value in now.items())
        self._context.events.emit("config", f"{message}.", values=now)
        if self._training.slots is not None:  # else start-up stores them
            await self._training.store_settings()
        return now

    async def restart_worker(self, number: int) -> None:
        """Have a worker closed and replaced. That is no fault, and spends none of its restarts."""
        self._require_live()
        states = {worker["id"]: worker["state"] for worker in self._training.pool.status()}
        if number not in states:
            raise IndexError(f"There is no worker {number}.")
        if states[number] not in ("waiting", "collecting"):
            raise NotRunning(f"Worker {number} is {states[number]}.")
        self._training.pool.replace_on_request(number)
        self._context.events.emit("worker_restart", f"Worker {number} is being replaced on request.", worker=number)

    async def call(self, name: str, /, *args: Any, remember: bool = True, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, between its steps, and return the results by env index.

        The latest call of each name is made again on any env that is rebuilt, also after a resume, unless `remember`
        is false. An env that is down gives None. If the call fails in any env, this raises CallFailed.
        """
        return await self._calls.make("call", name, args, kwargs, remember=remember)

    async def set_attr(self, name: str, value: Any) -> None:
        """Set an attribute that every training env has. It is set again on any env that is rebuilt."""
        await self._calls.make("set_attr", name, (value,), {}, remember=True)

    async def get_attr(self, name: str) -> list[Any]:
        return await self._calls.make("get_attr", name, (), {}, remember=False)

    def history(self) -> dict[str, list[Any]]:
        """Steps, time, return and speed over the whole run, at up to a thousand of its updates."""
        return self._directory.history.columns()

    async def checkpoint(self) -> Path:
        """Write a checkpoint as soon as the learner is free, and return its path. It is never pruned."""
        self._require_live()
        saving = asyncio.create_task(self._training.save("requested"))
        ending = asyncio.create_task(self.lifetime.done.wait())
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
        return [{**supervisor, "stack": own}, *map(dict, await self._training.stacks())]

    async def announce(self, url: str, token: str) -> None:
        """Tell the owner of the directory, and nobody else, how to reach the HTTP API."""
        self.url, self.token, self._training.serves_http = url, token, True
        await self._directory.write_json(layout.HTTP, {"url": url, "token": token}, sync=False, mode=0o600)

    async def highest_scraped(self, counters: Mapping[str, int]) -> dict[str, int]:
        """For asyncrl's own front ends: the highest of each counter that has been given here, in any invocation."""
        scraped = self._directory.scraped
        highest = {name: max(value, scraped.get(name, 0)) for name, value in counters.items()}
        if highest != scraped:
            self._directory.scraped = highest
            if not self.lifetime.ending:  # the directory is about to be given up
                await self._directory.write_json(layout.SCRAPED, highest, sync=False)
        return highest

    def _set_paused(self, paused: bool) -> None:
        self._require_live()
        if paused != self._training.paused:
            self._training.set_paused(paused)
            self._context.events.emit("paused" if paused else "unpaused")

    def _require_live(self) -> None:
        if self.lifetime.ending:
            raise NotRunning(f"The run is {self.state}.")
