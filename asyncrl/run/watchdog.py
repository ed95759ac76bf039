"""Watching the run as a whole: memory, and stalls that no single deadline catches."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from asyncrl.config import Config
from asyncrl.context import Context
from asyncrl.errors import Fault, Phase, RunFailed
from asyncrl.errors.frames import format_stack
from asyncrl.process.supervised import ChildStatus, Supervised
from asyncrl.process.timing import StillTimer

_TICK_S = 0.25


def stall_timeout(config: Config) -> float:
    if not config.is_auto("stall_timeout_s"):
        return config.stall_timeout_s
    workers = config.workers
    deadlines = [workers.start_timeout_s, workers.reset_timeout_s, workers.step_timeout_s, config.learner.timeout_s]
    return max(deadlines + [config.cluster.wait_timeout_s] * bool(config.cluster.address)) + 60


async def stacks(handles: Sequence[Supervised]) -> list[dict[str, object]]:
    """Where each child is now."""

    async def locate(handle: Supervised) -> dict[str, object]:
        entry = {"who": handle.name, "pid": None, "state": handle.state, "phase": "", "where": "", "stack": ""}
        if handle.child is None or handle.child.lost.done():
            return {**entry, "stack": "It has no process at the moment."}
        phase = handle.child.heartbeat.read().phase.label
        where, stack = await handle.child.locate()
        return {**entry, "pid": handle.child.pid, "phase": phase, "where": where, "stack": stack}

    return await asyncio.gather(*map(locate, handles))


async def watch_for_stall(
    context: Context,
    child_statuses: Callable[[], list[ChildStatus]],
    all_stacks: Callable[[], Awaitable[list[dict[str, object]]]],
    waiting_for: Callable[[], str | None],
) -> None:
    """End the run when no child has moved for `stall_timeout_s`. `waiting_for` gives None during a pause."""
    timer = StillTimer()
    while True:
        await asyncio.sleep(_TICK_S)
        readings = [child_status.reading for child_status in child_statuses() if child_status.reading]
        # A child that waits for another keeps beating, but that is not progress.
        moving = [None if reading.phase in (Phase.WAIT, Phase.LOOP) else reading for reading in readings]
        limit = stall_timeout(context.config)
        if timer.sample(time.monotonic(), moving if (waited := waiting_for()) else None) >= limit:
            dump = "\n".join(format_stack(entry) for entry in await all_stacks())
            fault = Fault("stall", f"made no progress for {limit:g} s", f"it waits for {waited}", traceback=dump)
            raise RunFailed(replace(fault, advice="If this is normal, raise stall_timeout_s."))


async def watch_memory(context: Context, handles: Callable[[], Sequence[Supervised]]) -> None:
    while True:
        await asyncio.sleep(4 * _TICK_S)
        sizes = await context.children.memory_mb()
        for handle in handles():
            handle.memory_mb = round(sizes[handle.child], 1) if handle.child and handle.child in sizes else None
            handle.check_memory()
