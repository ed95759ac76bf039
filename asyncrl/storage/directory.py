"""Writing the run directory, on one thread of its own so that the loop never waits for a disk."""

import asyncio
import contextlib
import json
import os
import pickle
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from asyncrl.config import Config
from asyncrl.config.secrets import Redactor
from asyncrl.config.stored import dump, to_plain, to_yaml
from asyncrl.context import Context
from asyncrl.envs.messages import EnvCall
from asyncrl.errors import ConfigError, Fault
from asyncrl.files import append, patiently, replacing, reserve
from asyncrl.process import output
from asyncrl.storage import best, checkpoints, invocation, layout, provenance, resuming
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.faults import FaultFiles
from asyncrl.storage.locking import LockedDirectory
from asyncrl.storage.whereabouts import current_path
from asyncrl.telemetry.events import Event
from asyncrl.telemetry.history import History

SET_ASIDE = "metrics.set-aside.jsonl"
_SUMMARY_BYTES = 256 << 10


class RunDirectory:
    """A write that fails is reported, and training goes on."""

    def __init__(self, locked: LockedDirectory, context: Context, disk: Executor) -> None:
        self.locked, self.checkpoint = locked, locked.checkpoint
        self._announced_path = locked.path
        self._redactor = Redactor(context.config)
        self._held_output: defaultdict[str, bytes] = defaultdict(bytes)
        self._stored: tuple[Config, str] | None = None
        self._context, self._disk = context, disk
        self._damaged = locked.damaged or {}
        self._lines: defaultdict[str, list[str]] = defaultdict(list)
        self._failing: set[str] = set()
        self.history = History()
        #: The highest counters that Prometheus has been given.
        self.scraped: dict[str, int] = {}
        self._plotted: list[Event] = []
        self._plot_file = f"{layout.TENSORBOARD}/events.out.tfevents.{int(time.time())}.{locked.invocation}"
        context.events.steps = self.checkpoint.steps if self.checkpoint else 0
        context.events.listeners.append(self._note)
        self._faults = FaultFiles(lambda: self.path)
        context.keep_fault = self._faults.keep

    @property
    def path(self) -> Path:
        return self.locked.path

    @property
    def checkpoints(self) -> Path:
        return self.path / checkpoints.FOLDER

    async def blocking[T](self, function: Callable[..., T], *args: Any) -> T:
        # Shielded, so that what was handed to the thread is written even if the caller is cancelled.
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._disk, function, *args))

    async def open(self) -> None:
        started = await self.blocking(invocation.describe, self._context)
        if self.locked.provenance[-1:] != [started]:
            self.locked.provenance.append(started)
        if self.locked.fresh:  # first of all, or a kill would leave a folder that is neither empty nor a run
            await self.record({})
        await self.remove(layout.HTTP)
        with contextlib.suppress(OSError, ConfigError):
            self.scraped = await self.blocking(lambda: layout.read_json(self.path / layout.SCRAPED) or {})
        await self._attempt(layout.LOGS, lambda path: path.mkdir(exist_ok=True))
        await self._attempt(layout.EVENTS, _drop_torn_line)
        await self._attempt(layout.RESERVE, reserve, _SUMMARY_BYTES)

    async def announce_resume(self, chosen: dict[str, Any]) -> None:
        """Say what differs from the saved run, and set aside a best checkpoint that no longer compares."""
        await self.consider_peak()  # a kill may have left one
        message, fields = await self.blocking(resuming.take_stock, self.locked, self._context, chosen)
        self._context.events.emit("resumed", message, **fields)

    async def describe(self) -> dict[str, Any]:
        """What a checkpoint records about the settings and the code that it was trained with."""
        context, config = self._context, self._context.config
        if self._stored is None or self._stored[0] is not config:
            self._stored = config, await self.blocking(to_yaml, config)
        origin = await self.blocking(provenance.origin_of, context, self.path)
        return {"config": self._stored[1], "code": provenance.code_of(context), "origin": origin}

    async def is_other_env(self, checkpoint: Checkpoint) -> bool:
        context = self._context
        return await self.blocking(lambda: provenance.is_other_env(checkpoint.meta, context, to_plain(context.config)))

    async def consider_peak(self) -> None:
        await self._attempt(checkpoints.FOLDER, best.consider_peak)

    async def conclude(self, summary: dict[str, Any] | None) -> None:
        """Write the last events and the summary, in the room that was kept, and remove what only a live run needs."""
        await self.consider_peak()
        for name in (checkpoints.RESERVE, checkpoints.CANDIDATE):
            await self.remove(f"{checkpoints.FOLDER}/{name}")
        await self.flush(last=True)
        if summary is not None:
            await self.write_json(layout.SUMMARY, summary, room=layout.RESERVE)
        for name in (layout.RESERVE, layout.STATUS, layout.HTTP):
            await self.remove(name)

    async def record(self, chosen: dict[str, Any]) -> None:
        """Store the settings. `chosen` are those that `auto` picked for this invocation alone."""
        config, locked = self._context.config.filled(chosen), self.locked
        record = {
            "format": layout.FORMAT,
            "invocation": locked.invocation,
            "chosen": chosen,
            "replaced": locked.replaced,
            "given": locked.given,
            "origin": provenance.origin_of(self._context, self.path),
            "provenance": locked.provenance,
        }
        # Both are handed to the thread at once, so that neither a cancellation nor a later change comes between.
        writes = (self.write_json(layout.RECORD, record), self._attempt(layout.CONFIG, _write_config, config))
        await asyncio.shield(asyncio.gather(*writes))

    async def write_json(
        self, name: str, content: dict[str, Any], *, sync: bool = True, mode: int = 0o666, room: str | None = None
    ) -> None:
        text = json.dumps(content, indent=1, allow_nan=False) + "\n"

        def replace(path: Path) -> None:
            with replacing(path, sync=sync, mode=mode, room=self.path / room if room else None) as file:
                file.write(text.encode())

        await self._attempt(name, replace)

    async def store_calls(self, calls: list[EnvCall]) -> None:
        """The user's arguments may be secret, so they stay out of checkpoints."""
        await self._attempt(layout.CALLS, _write_private, pickle.dumps([vars(call) for call in calls]))

    async def stored_calls(self) -> list[EnvCall]:
        if self.checkpoint is None:  # the run starts over
            await self.remove(layout.CALLS)
        try:
            return [
                EnvCall(**fields) for fields in pickle.loads(await self.blocking((self.path / layout.CALLS).read_bytes))
            ]
        except FileNotFoundError:
            return []

    async def remove(self, name: str) -> None:
        await self._attempt(name, lambda path: patiently(lambda: path.unlink(missing_ok=True)))

    async def flush(self, *, last: bool = False) -> None:
        """Write out the events, the metrics and the children's output."""
        if self.path != self._announced_path:
            self._announced_path = self.path
            self._context.events.emit(
                "moved", f"The run directory was moved to {self.path}, and the run goes on there."
            )
        lines, self._lines = self._lines, defaultdict(list)
        writes = [self._attempt(name, append, "".join(rows).encode()) for name, rows in lines.items()]
        if faults := self._faults.take():
            writes.append(self._attempt(layout.FAULTS, self._faults.write, faults))
        if self._plotted:
            writes.append(self._attempt(self._plot_file, _plot, self._plotted))
            self._plotted = []
        for who, buffered in self._context.children.outputs.items():
            data = self._held_output[who] + buffered.take()
            data, self._held_output[who] = (data, b"") if last or not data else self._redactor.split(data)
            if data:
                name = f"{layout.LOGS}/{who.removeprefix('the ').replace(' ', '-')}.log"
                writes.append(self._attempt(name, output.save, data, self._redactor))
        # The thread works in order, so the last job also waits for what an earlier flush is still writing.
        await asyncio.shield(asyncio.gather(*writes, self.blocking(bool)))

    async def reload(self) -> Checkpoint | None:
        self.checkpoint, self._damaged = await self.blocking(lambda: checkpoints.newest(self._at(checkpoints.FOLDER)))
        return self.checkpoint

    async def rewind(self, steps: int) -> None:
        """Set aside what lies past the checkpoint that was loaded: damaged newer ones, and metrics."""
        damaged, self._damaged = self._damaged, {}
        for path, problem in damaged.items():
            message = f"{problem}. It was set aside as damaged, and the previous checkpoint is used."
            self._context.events.emit("damaged_checkpoint", message, path=str(path))
            await self._attempt(str(path), lambda path: path.replace(path.with_suffix(".damaged")))
        await self.flush()
        await self._attempt(layout.METRICS, _cut_metrics, steps)
        self.history = await self.blocking(History.read, self.path / layout.METRICS)

    def _note(self, event: Event) -> None:
        if self._context.config.log.tensorboard and event["event"] in ("started", "restored", "update", "evaluation"):
            self._plotted.append(event)
        if event["event"] == "update":
            self.history.add(event)
            self._lines[layout.METRICS].append(json.dumps({k: v for k, v in event.items() if k != "event"}) + "\n")
        else:
            self._lines[layout.EVENTS].append(json.dumps(event) + "\n")

    def _at(self, name: str) -> Path:
        """The path of a file of the run, wherever its directory is by now. Blocks."""
        self.locked.path = current_path(self.path, self.locked.lock)
        return self.path / name

    async def _attempt(self, name: str, action: Callable[..., object], *args: Any) -> None:
        try:
            await self.blocking(lambda: action(self._at(name), *args))
            self._failing.discard(name)
        except OSError as error:
            if name not in self._failing:
                self._failing.add(name)
                reason, outcome = error.strerror or str(error), f"{self.path / name} is out of date."
                self._context.events.fault(Fault("disk", "could not write to its directory", reason, outcome=outcome))


def _write_config(path: Path, config: Config) -> None:
    """This is the only file that holds a secret from the settings, and then only its owner may read it."""
    settings = to_plain(config, with_secrets=True)
    with replacing(path, mode=0o666 if settings == to_plain(config) else 0o600) as file:
        file.write(dump(settings).encode())


def _write_private(path: Path, data: bytes) -> None:
    with replacing(path, mode=0o600) as file:
        file.write(data)


def _plot(path: Path, events: list[Event]) -> None:
    from asyncrl.telemetry.tensorboard import append_events

    append_events(path, events)


def _cut_metrics(path: Path, steps: int) -> None:
    if not path.is_file():
        return
    with path.open("rb+") as file:
        kept = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["steps"] > steps:
                    break
            except ValueError:
                break
            kept += len(line)
        file.seek(kept)
        rest = file.read()
        if whole_lines := rest[: rest.rfind(b"\n") + 1]:
            append(path.with_name(SET_ASIDE), whole_lines)
        file.truncate(kept)


def _drop_torn_line(path: Path) -> None:
    """A kill in mid-write leaves half a line, which would spoil the next one."""
    if path.is_file() and not (content := path.read_bytes()).endswith(b"\n"):
        os.truncate(path, content.rfind(b"\n") + 1)
