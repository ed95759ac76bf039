"""Evaluating a stored run, with no training around it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncrl import checkpoints
from asyncrl.config.sources import Settings, from_text, merge
from asyncrl.config.validate import validate
from asyncrl.errors import ConfigError, RunFailed
from asyncrl.run.context import Context
from asyncrl.run.evaluation import EvaluatorSeat
from asyncrl.run.events import Event
from asyncrl.run.stored import is_live


async def evaluate(
    path: Path, settings: Settings, *, best: bool, sample: bool, listener: Callable[[Event], None]
) -> dict[str, Any]:
    """Play `eval.episodes` episodes with a checkpoint, on its run's env under any new `settings`."""
    checkpoint, damaged = checkpoints.find(path, best=best)
    config = validate(merge(from_text(checkpoint.meta["config"]), settings))
    context = Context.create(config, 0)
    events = context.events
    events.listeners.append(listener)
    for problem in damaged.values():
        events.emit("damaged_checkpoint", f"{problem}. The previous checkpoint is used.")
    code = (config.env.id, *(wrapper.id for wrapper in config.env.wrappers), config.model.encoder, config.algo.name)
    if imported := [name for name in code if isinstance(name, str) and ":" in name]:
        events.emit("importing", f"Importing {', '.join(imported)}, as the checkpoint's settings say.")
    # An index past the training envs' and their evaluator's, whose ports are taken while the run is live.
    seat = EvaluatorSeat(context, int(config.env.count) + 1 if path.is_dir() and is_live(path) else 0)
    async with context.nursery:
        keeping = asyncio.create_task(seat.keep())
        playing = asyncio.create_task(seat.evaluate(checkpoint, config.eval.episodes, sample=sample))
        try:
            await asyncio.wait([keeping, playing], return_when=asyncio.FIRST_COMPLETED)
            if keeping.done():
                keeping.result()
        except RunFailed as failure:
            fault = failure.fault.scrubbed(events.redact)
            raise (ConfigError(fault.detail) if fault.kind == "config" else RunFailed(fault)) from None
        finally:
            keeping.cancel()
            playing.cancel()
            await asyncio.wait([keeping, playing])
            await seat.retire()
    about = {"checkpoint": str(checkpoint.path), "steps": checkpoint.meta["progress"]["steps"], "faults": seat.restarts}
    return {**playing.result(), **about}
