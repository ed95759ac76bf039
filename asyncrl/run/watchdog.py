"""Watching the run as a whole: outages, and stalls that no single deadline catches."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from asyncrl.collection.pool import Pool
from asyncrl.config import Config
from asyncrl.context import Context
from asyncrl.envs.health import Outage
from asyncrl.errors import Fault, Phase, RunFailed
from asyncrl.errors.frames import format_stack
from asyncrl.process.supervised import ChildStatus
from asyncrl.process.timing import StillTimer
from asyncrl.telemetry.status import OutageStatus, Stack
from asyncrl.units import duration, plural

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
    """Say when envs that worked go down and come back. End the run if it cannot go on without them for too long."""
    events, timer = context.events, StillTimer()
    began: float | None = None
    was_blocked = False
    while True:
        await asyncio.sleep(_TICK_S)
        outage, now = pool.outage(), time.monotonic()
        if outage is None:
            if began is not None:
                events.emit(
                    "recovered", f"The envs are back after {duration(now - began)}.", down_s=round(now - began, 1)
                )
            began, was_blocked = None, False
            timer.sample(now, None)
            continue
        blocked, limit_s = blocks_training(context, pool, outage), context.config.workers.outage_timeout_s
        if began is None or (blocked and not was_blocked):
            began, was_blocked = began or now - outage.since_s, blocked
            meanwhile = f"The run waits up to {duration(limit_s)} for them" if blocked else "The others keep training"
            message = f"{describe_outage(context, outage)}\n{meanwhile}, and they are tried again and again."
            events.emit("outage", message, **outage_status(context, outage))
            if blocked:
                await save()
        if timer.sample(now, (blocked and pool.slots.is_open) or None) >= limit_s:
            outcome = (
                f"The run gave up because {plural(outage.envs_down, 'env')} stayed down for {duration(outage.since_s)}."
            )
            advice = "To wait longer, raise workers.outage_timeout_s."
            raise RunFailed(replace(outage.cause, outcome=outcome, advice=advice))


def blocks_training(context: Context, pool: Pool, outage: Outage | None) -> bool:
    in_step = pool.plan.value is not None and pool.plan.value.in_step
    return outage is not None and (in_step or outage.envs_down >= context.config.env.count)


def outage_status(context: Context, outage: Outage) -> OutageStatus:
    cause = context.events.redact(outage.cause.message)
    return {"since_s": round(outage.since_s, 1), "envs_down": outage.envs_down, "cause": cause}


def describe_outage(context: Context, outage: Outage) -> str:
    status, since = (
        outage_status(context, outage),
        time.strftime("%H:%M:%S", time.localtime(time.time() - outage.since_s)),
    )
    return f"{outage.envs_down} of {context.config.env.count} envs are down since {since}. {status['cause']}"
