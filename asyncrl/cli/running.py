"""Commands that go on for long, with signals turned into a clean stop."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from asyncrl import api
from asyncrl.errors import RunFailed
from asyncrl.process import system

if TYPE_CHECKING:
    from asyncrl.config.sources import Settings
    from asyncrl.run.run import Run


def run_to_end(settings: Callable[[], Settings], folder: Path | None, resume: bool) -> NoReturn:
    _exit(system.run_main(lambda: _supervise(settings, folder, resume)))


def until_signalled(work: Callable[[], Coroutine[Any, Any, int]]) -> NoReturn:
    """Exit with the code that `work` returns. A signal cancels it."""

    async def main() -> int:
        task = asyncio.create_task(work())
        received = _on_stop_signal(lambda name: task.cancel())
        await asyncio.wait([task])
        return 128 + received[0] if task.cancelled() else task.result()

    _exit(system.run_main(main))


def _exit(code: int) -> NoReturn:
    # The run is saved and reaped. A normal exit would wait for a terminal that may be blocked for good.
    if any(thread.daemon for thread in threading.enumerate()):
        os._exit(code)
    sys.exit(code)


def _on_stop_signal(stop: Callable[[str], object]) -> list[int]:
    """Have `stop` called on the loop with a signal's name. The list that is returned gathers their numbers."""
    loop = asyncio.get_running_loop()
    received: list[int] = []

    def on_signal(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            os._exit(128 + number)  # the children do not outlive this process
        received.append(number)
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop, signal.Signals(number).name)

    for number in system.stop_signals():
        signal.signal(number, on_signal)
    return received


async def _supervise(settings: Callable[[], Settings], folder: Path | None, resume: bool) -> int:
    run: Run | None = None
    received = _on_stop_signal(lambda name: run.lifetime.request_stop(name) if run else None)
    async with api.launch(settings, folder, resume, progress=sys.stderr is not None, standalone=True) as started:
        run = started
        if received:
            run.lifetime.request_stop(signal.Signals(received[0]).name)
        with contextlib.suppress(RunFailed):  # the display prints the report
            await run.wait()
    return 1 if run.state == "failed" else 128 + received[0] if received else 0
