"""Writing the run directory, on one thread of its own so that the loop never waits for a disk."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, TypeVar

from asyncrl.config import Config
from asyncrl.config.stored import to_yaml
from asyncrl.context import Context
from asyncrl.errors import Fault
from asyncrl.files import append, patiently, replacing
from asyncrl.process import output
from asyncrl.storage import checkpoints, layout
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.locking import LockedDirectory
from asyncrl.telemetry.events import Event
from asyncrl.telemetry.history import History

T = TypeVar("T")
SET_ASIDE = "metrics.set-aside.jsonl"


class RunDirectory:
    """A write that fails is reported, and training goes on."""

    def __init__(self, locked: LockedDirectory, context: Context, disk: Executor) -> None:
        self.locked, self.path, self.checkpoint = locked, locked.path, locked.checkpoint
        self.checkpoints = locked.path / checkpoints.FOLDER
        self._context, self._disk = context, disk
        self._damaged = locked.damaged or {}
        self._lines: defaultdict[str, list[str]] = defaultdict(list)
        self._failing: set[str] = set()
        self.history = History()
        self._plotted: list[Event] = []
        self._plot_file = f"{layout.TENSORBOARD}/events.out.tfevents.{int(time.time())}.{locked.invocation}"
        context.events.listeners.append(self._note)

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        # Shielded, so that what was handed to the thread is written even if the caller is cancelled.
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._disk, function, *args))

    async def open(self) -> None:
        await self.remove(layout.HTTP)
        await self._attempt(layout.LOGS, lambda path: path.mkdir(exist_ok=True))
        await self._attempt(layout.EVENTS, _drop_torn_line)
        if self.locked.fresh:
            await self.record({})

    async def record(self, chosen: dict[str, Any]) -> None:
        """Store the settings. `chosen` are those that `auto` picked for this invocation alone."""
        config, locked = self._context.config.filled(chosen), self.locked
        record = {
            "format": layout.FORMAT,
            "invocation": locked.invocation,
            "chosen": chosen,
            "replaced": locked.replaced,
        }
        # Both are handed to the thread at once, so that neither a cancellation nor a later change comes between.
        writes = (self.write_json(layout.RECORD, record), self._attempt(layout.CONFIG, _write_config, config))
        await asyncio.shield(asyncio.gather(*writes))

    async def write_json(self, name: str, content: dict[str, Any], *, sync: bool = True, mode: int = 0o666) -> None:
        text = json.dumps(content, indent=1, allow_nan=False) + "\n"

        def replace(path: Path) -> None:
            with replacing(path, sync=sync, mode=mode) as file:
                file.write(text.encode())

        await self._attempt(name, replace)

    async def remove(self, name: str) -> None:
        await self._attempt(name, lambda path: patiently(lambda: path.unlink(missing_ok=True)))

    async def flush(self) -> None:
        """Write out the events, the metrics and the children's output."""
        lines, self._lines, redact = self._lines, defaultdict(list), self._context.events.redact
        writes = [self._attempt(name, append, "".join(rows).encode()) for name, rows in lines.items()]
        if self._plotted:
            writes.append(self._attempt(self._plot_file, _plot, self._plotted))
            self._plotted = []
        for who, buffered in self._context.children.outputs.items():
            if data := buffered.take():
                name = f"{layout.LOGS}/{who.removeprefix('the ').replace(' ', '-')}.log"
                writes.append(self._attempt(name, output.save, data, redact))
        # The thread works in order, so the last job also waits for what an earlier flush is still writing.
        await asyncio.shield(asyncio.gather(*writes, self.blocking(bool)))

    async def reload(self) -> Checkpoint | None:
        self.checkpoint, self._damaged = await self.blocking(checkpoints.newest, self.checkpoints)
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

    async def _attempt(self, name: str, action: Callable[..., object], *args: Any) -> None:
        try:
            await self.blocking(action, self.path / name, *args)
            self._failing.discard(name)
        except OSError as error:
            if name not in self._failing:
                self._failing.add(name)
                reason, outcome = error.strerror or str(error), f"{self.path / name} is out of date."
                self._context.events.fault(Fault("disk", "could not write to its directory", reason, outcome=outcome))


def _write_config(path: Path, config: Config) -> None:
    with replacing(path) as file:
        file.write(to_yaml(config).encode())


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
