"""Where a vector env's events and its workers' output go: to the `asyncrl` logger and stderr, or also to a folder."""

import asyncio
import json
import logging
import re
import sys
from collections import defaultdict
from pathlib import Path

from asyncrl.cli.display.text import event_text, printable
from asyncrl.config.secrets import Redactor
from asyncrl.context import Context
from asyncrl.errors import ConfigError
from asyncrl.files import append
from asyncrl.process import output
from asyncrl.storage import layout
from asyncrl.storage.faults import FaultFiles
from asyncrl.telemetry.events import Event

_FLUSH_S = 0.25
_HEADING = re.compile(r"^--- worker \d+, pid \d+ ---\n", re.MULTILINE)
_LOG = logging.getLogger("asyncrl")


class Records:
    """After it is made, only the supervisor's thread uses it. A write that fails is logged, and the envs go on."""

    def __init__(self, context: Context, folder: Path | None) -> None:
        self._context, self._folder = context, folder
        self._redactor = Redactor(context.config)
        self._held: defaultdict[str, bytes] = defaultdict(bytes)
        self._lines: list[str] = []
        self._failing = False
        if folder is not None:
            if (folder / layout.RECORD).exists():
                raise ConfigError(f"{folder} holds a run, whose records would be mixed with these. Choose another dir.")
            try:
                (folder / layout.LOGS).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigError(f"Cannot use {error.filename} for the envs' records: {error.strerror}.") from None
            self._faults = FaultFiles(lambda: folder)
            context.keep_fault = self._faults.keep
        context.events.listeners.append(self._note)

    async def write_forever(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_S)
            self._flush(last=False)

    def close(self) -> None:
        self._flush(last=True)

    def _note(self, event: Event) -> None:
        if text := event_text(event):
            _LOG.warning("%s", printable(text))
        if self._folder is not None:
            self._lines.append(json.dumps(event) + "\n")
            self._flush(last=False)

    def _flush(self, *, last: bool) -> None:
        try:
            self._write(last)
            self._failing = False
        except (OSError, ValueError) as error:
            if not self._failing and self._folder is not None:
                _LOG.warning("The envs' records in %s are out of date: %s", self._folder, error)
            self._failing = True

    def _write(self, last: bool) -> None:
        lines, self._lines = self._lines, []
        if self._folder is not None and (faults := self._faults.take()):
            self._faults.write(self._folder / layout.FAULTS, faults)
        if self._folder is not None and lines:
            append(self._folder / layout.EVENTS, "".join(lines).encode())
        for who, buffered in self._context.children.outputs.items():
            data = self._held[who] + buffered.take()
            data, self._held[who] = (data, b"") if last or not data else self._redactor.split(data)
            if data and self._folder is not None:
                output.save(self._folder / layout.LOGS / f"{who.replace(' ', '-')}.log", data, self._redactor)
            elif data and sys.stderr is not None:
                sys.stderr.write(printable(_HEADING.sub("", self._redactor(data.decode(errors="replace")))))
