"""Feeding a screen from a run, on a thread of its own: a full terminal blocks its writer, and must not the run."""

import asyncio
import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

from asyncrl.cli.display import text
from asyncrl.cli.display.screens import Lines, Panel
from asyncrl.run.run import Run
from asyncrl.telemetry.events import Event
from asyncrl.telemetry.status import ENDED

_REFRESH_S = 0.25
_DRAIN_S = 2.0


class Printer(threading.Thread):
    def __init__(self, panel: type[Panel] = Panel, lines: type[Lines] = Lines) -> None:
        super().__init__(name="asyncrl-display", daemon=True)
        self._panel, self._lines = panel, lines
        self._items: deque[str | dict[str, Any] | None] = deque(maxlen=1000)
        self._arrived = threading.Event()
        self._stream = sys.stderr

    def put(self, item: str | dict[str, Any] | None) -> None:
        """Text to print, a status to show, or None to end. A status is dropped while the screen is behind."""
        if not (isinstance(item, dict) and len(self._items) > 10):
            self._items.append(item)
            self._arrived.set()

    async def finish(self) -> None:
        self.put(None)
        give_up = time.monotonic() + _DRAIN_S
        while self.is_alive() and time.monotonic() < give_up:
            await asyncio.sleep(0.005)

    def run(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # stderr was closed; the run directory has it all
            screen = self._panel(self._stream) if self._stream.isatty() else self._lines(self._stream)
            with contextlib.closing(screen):
                while self._arrived.wait():
                    self._arrived.clear()
                    while self._items:
                        if (item := self._items.popleft()) is None:
                            return
                        screen.say(item) if isinstance(item, str) else screen.show(item)


@contextlib.asynccontextmanager
async def showing(run: Run, *, report_failure: bool) -> AsyncIterator[None]:
    printer = Printer()
    held_back: list[str] = []

    def on_event(event: Event) -> None:
        if (words := text.event_text(event)) is None:
            return None
        # An env that can never start fails several times over. Its error is shown once, as the run's failure.
        if event["event"] == "fault" and run.state == "starting" and event["pid"]:
            return held_back.append(words)
        for item in (*held_back, words) if event["event"] == "started" else (words,):
            printer.put(item)
        if event["event"] == "started":
            held_back.clear()
        return None

    async def refresh() -> None:
        while run.state not in ENDED:
            printer.put(run.lifetime.snapshot())
            await asyncio.sleep(_REFRESH_S)

    run.listen(on_event)
    printer.start()
    printer.put(f"Run directory: {text.typed_path(str(run.dir))}")
    if run.url and run.token:  # a log may be read by others, so the token goes to a terminal only
        token = quote(run.token, safe="") if sys.stderr.isatty() else "TOKEN (from http.json)"
        printer.put(f"Dashboard: {run.url}/#token={token}")
    refreshing = asyncio.create_task(refresh())
    try:
        yield
    finally:
        refreshing.cancel()
        if run.state in ENDED and not run.lifetime.refused and (report_failure or run.state != "failed"):
            printer.put(text.ending(run.lifetime.snapshot()))
        await printer.finish()
