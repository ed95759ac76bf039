"""Watching the run as a whole: memory, and stalls that no single deadline catches."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from asyncrl.config import Config
from asyncrl.errors import Fault, Phase, RunFailed
from asyncrl.errors.frames import format_stack
from asyncrl.process.timing import StillTimer
from asyncrl.run.context import Context
from asyncrl.run.seat import Glance, Seat

_TICK_S = 0.25


def stall_timeout(config: Config) -> float:
    if config.stall_timeout_s != "auto":
        return config.stall_timeout_s
    workers = config.workers
    deadlines = [workers.start_timeout_s, workers.reset_timeout_s, workers.step_timeout_s, config.learner.timeout_s]
    return max(deadlines + [config.cluster.wait_timeout_s] * bool(config.cluster.address)) + 60


async def stacks(seats: Sequence[Seat]) -> list[dict[str, object]]:
    """Where each child is now."""

    async def locate(seat: Seat) -> dict[str, object]:
        entry = {"who": seat.name, "pid": None, "state": seat.state, "phase": "", "where": "", "stack": ""}
        if seat.child is None or seat.child.lost.done():
            return {**entry, "stack": "It has no process at the moment."}
        phase = seat.child.pulse.read().phase.label
        where, stack = await seat.child.locate()
        return {**entry, "pid": seat.child.pid, "phase": phase, "where": where, "stack": stack}

    return await asyncio.gather(*map(locate, seats))


async def watch_for_stall(
    context: Context,
    glances: Callable[[], list[Glance]],
    all_stacks: Callable[[], Awaitable[list[dict[str, object]]]],
    waiting_for: Callable[[], str | None],
) -> None:
    """End the run when no child has moved for `stall_timeout_s`. `waiting_for` gives None during a pause."""
    timer = StillTimer()
    while True:
        await asyncio.sleep(_TICK_S)
        readings = [glance.reading for glance in glances() if glance.reading]
        # A child that waits for another keeps beating, but that is not progress.
        moving = [None if reading.phase in (Phase.WAIT, Phase.LOOP) else reading for reading in readings]
        limit = stall_timeout(context.config)
        if timer.sample(time.monotonic(), moving if (waited := waiting_for()) else None) >= limit:
            dump = "\n".join(format_stack(entry) for entry in await all_stacks())
            fault = Fault("stall", f"made no progress for {limit:g} s", f"it waits for {waited}", traceback=dump)
            raise RunFailed(replace(fault, advice="If this is normal, raise stall_timeout_s."))


async def watch_memory(context: Context, seats: Callable[[], Sequence[Seat]]) -> None:
    while True:
        await asyncio.sleep(4 * _TICK_S)
        sizes = await context.nursery.memory_mb()
        for seat in seats():
            seat.memory_mb = round(sizes[seat.child], 1) if seat.child and seat.child in sizes else None
            seat.check_memory()
