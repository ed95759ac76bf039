"""Watching for envs that once worked and are down."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from asyncrl.context import Context
from asyncrl.envs.health import Outage
from asyncrl.errors import RunFailed
from asyncrl.process.timing import StillTimer
from asyncrl.telemetry.status import OutageStatus
from asyncrl.units import duration, plural

_TICK_S = 0.25


async def watch_outages(
    context: Context,
    find: Callable[[], Outage | None],
    blocks: Callable[[Outage], bool],
    wants_steps: Callable[[], bool],
    save: Callable[[], Awaitable[object]],
) -> None:
    """Say when envs that worked go down and come back. End the run if it cannot go on without them for too long.

    The clock runs while the outage `blocks` the work and anyone `wants_steps`. `save` is awaited when it first blocks.
    """
    events, timer = context.events, StillTimer()
    began: float | None = None
    was_blocked = False
    while True:
        await asyncio.sleep(_TICK_S)
        outage, now = find(), time.monotonic()
        if outage is None:
            if began is not None:
                events.emit(
                    "recovered", f"The envs are back after {duration(now - began)}.", down_s=round(now - began, 1)
                )
            began, was_blocked = None, False
            timer.sample(now, None)
            continue
        blocked, limit_s = blocks(outage), context.config.workers.outage_timeout_s
        if began is None or (blocked and not was_blocked):
            began, was_blocked = began or now - outage.since_s, blocked
            meanwhile = f"The run waits up to {duration(limit_s)} for them" if blocked else "The others keep training"
            message = f"{describe_outage(context, outage)}\n{meanwhile}, and they are tried again and again."
            events.emit("outage", message, **outage_status(context, outage))
            if blocked:
                await save()
        if timer.sample(now, (blocked and wants_steps()) or None) >= limit_s:
            outcome = (
                f"The run gave up because {plural(outage.envs_down, 'env')} stayed down for {duration(outage.since_s)}."
            )
            advice = "To wait longer, raise workers.outage_timeout_s."
            raise RunFailed(replace(outage.cause, outcome=outcome, advice=advice))


def outage_status(context: Context, outage: Outage) -> OutageStatus:
    cause = context.events.redact(outage.cause.message)
    return {"since_s": round(outage.since_s, 1), "envs_down": outage.envs_down, "cause": cause}


def describe_outage(context: Context, outage: Outage) -> str:
    status, since = (
        outage_status(context, outage),
        time.strftime("%H:%M:%S", time.localtime(time.time() - outage.since_s)),
    )
    return f"{outage.envs_down} of {context.config.env.count} envs are down since {since}. {status['cause']}"
