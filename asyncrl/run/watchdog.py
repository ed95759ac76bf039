"""Watching the run as a whole: outages, and stalls that no single deadline catches."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from asyncrl.collection.pool import Pool
from asyncrl.config import Config
from asyncrl.context import Context
from asyncrl.envs.health import Outage
from asyncrl.envs.outages import watch_outages
from asyncrl.errors import Fault, Phase, RunFailed
from asyncrl.errors.frames import format_stack
from asyncrl.process.supervised import ChildStatus
from asyncrl.process.timing import StillTimer
from asyncrl.telemetry.status import Stack

_TICK_S = 0.25


def stall_timeout(config: Config) -> float:
    if not config.is_auto("stall_timeout_s"):
        return config.stall_timeout_s
    workers = config.workers
    deadlines = [workers.start_timeout_s, workers.reset_timeout_s, workers.step_timeout_s, config.learner.timeout_s]
    return max(deadlines + [config.cluster.wait_timeout_s] * bool(config.cluster.address)) + 60


async def watch_for_stall(
    context: Context,
    child_statuses: Callable[[], list[ChildStatus]],
    all_stacks: Callable[[], Awaitable[list[Stack]]],
    waiting_for: Callable[[], str | None],
) -> None:
    """End the run when no child has moved for `stall_timeout_s`. `waiting_for` gives None while no clock should run."""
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


async def watch_for_outage(context: Context, pool: Pool, save: Callable[[], Awaitable[object]]) -> None:
    blocks = partial(blocks_training, context, pool)
    await watch_outages(context, pool.outage, blocks, lambda: pool.slots.is_open, save)


def blocks_training(context: Context, pool: Pool, outage: Outage | None) -> bool:
    lockstep = pool.plan.value is not None and pool.plan.value.lockstep
    return outage is not None and (lockstep or outage.envs_down >= context.config.env.count)
