"""Supervised children with no training around them, as for evaluating a stored run."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncrl import extras
from asyncrl.config.evaluation import laid_over
from asyncrl.config.fields import Code
from asyncrl.config.secrets import MASK, unmasked
from asyncrl.config.sources import Settings, from_file, from_text, merge, names_code
from asyncrl.config.validate import validate
from asyncrl.context import Context
from asyncrl.errors import ConfigError, Fault, RunFailed
from asyncrl.evaluation.pool import Evaluators
from asyncrl.storage import checkpoints, layout, provenance
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.faults import FaultFiles
from asyncrl.storage.origin import relocated
from asyncrl.supervision import RunProcess
from asyncrl.telemetry.events import Event
from asyncrl.units import plural


async def evaluate(
    path: Path,
    settings: Settings,
    *,
    best: bool,
    sample: bool,
    video: Path | None,
    listener: Callable[[Event], None],
    against: Code | None = None,
) -> dict[str, Any]:
    """Play `eval.episodes` episodes with a checkpoint, on its run's evaluation env under any new `settings`."""
    if video:
        extras.require("video")
        if (video := video.absolute()).suffix not in (".mp4", ".webm", ".gif") or not video.parent.is_dir():
            raise ConfigError(f"{video} should end in .mp4, .webm or .gif, and be in a folder that exists.")
    checkpoint, damaged = checkpoints.find(path, best=best)
    checkpoint, folders = relocated(checkpoint)
    stored = laid_over(_with_secrets(checkpoint))  # first, so that a new key under `env` wins over a stored `eval.env`
    config = validate(laid_over(merge(stored, settings)))
    context = Context.create(config, 0, folders)
    context.recipe, events = replace(context.recipe.as_stored(checkpoint.meta), render=bool(video)), context.events
    events.listeners.append(listener)
    if checkpoint.run_dir:
        context.keep_fault = FaultFiles(lambda: checkpoint.run_dir or path).keep_now
    for problem in damaged.values():
        events.emit("damaged_checkpoint", f"{problem}. The previous checkpoint is used.")
    code = (
        config.env.id,
        *(wrapper.id for wrapper in config.env.wrappers),
        config.model.encoder,
        config.algo.name,
        *(x for x in config.agents.fixed.values() if names_code(str(x))),
    )
    if imported := [name for name in code if isinstance(name, str) and ":" in name]:
        events.emit("importing", f"Importing {', '.join(imported)}, as the checkpoint's settings say.")
    for change in provenance.code_changes(provenance.as_evaluated(checkpoint.meta), context):
        events.emit("code_changed", f"Since this checkpoint was trained, {change}.")
    for message in provenance.stranded_paths(checkpoint.meta, context):
        events.emit("relative_path", message)
    pool = Evaluators(context, layout.spare_env_index(checkpoint.run_dir or path, _envs_of_run(checkpoint)), against)
    result = await serve_alone(pool.handles, pool.evaluate(checkpoint, sample=sample, video=video))
    if result.get("error"):
        result["error"] = events.redact(result["error"])
    if not result["returns"]:
        action = f"could finish none of its {plural(config.eval.episodes, 'episode')}"
        raise RunFailed(Fault("exception", action, result.get("error") or "", who="the evaluation"))
    steps = checkpoint.meta["progress"]["steps"]
    return {**result, "checkpoint": str(checkpoint.path), "steps": steps, "faults": pool.status()["restarts"]}


def _with_secrets(checkpoint: Checkpoint) -> Settings:
    """The checkpoint's settings, with the secrets from its run's directory if this user may read them."""
    settings = from_text(checkpoint.meta["config"])
    if checkpoint.run_dir and MASK in checkpoint.meta["config"]:
        with contextlib.suppress(ConfigError):
            return unmasked(settings, from_file(checkpoint.run_dir / layout.CONFIG, limited=False))
    return settings


def _envs_of_run(checkpoint: Checkpoint) -> int:
    """While the run is live, its training envs and its evaluators have that many indices, and their ports."""
    stored = from_text(checkpoint.meta["config"])
    return int(stored["env"]["count"]) + int(stored["eval"].get("env", {}).get("count", 1))


async def serve_alone[T](handles: Sequence[RunProcess], job: Coroutine[Any, Any, T]) -> T:
    """Keep these children alive until `job` is done."""
    context = handles[0].context
    async with context.children:
        working = asyncio.create_task(job)
        tasks: list[asyncio.Task[Any]] = [*(asyncio.create_task(handle.supervise()) for handle in handles), working]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
            return working.result()
        except RunFailed as failure:
            fault = failure.fault.scrubbed(context.events.redact)
            raise (ConfigError(fault.detail) if fault.kind == "config" else RunFailed(fault)) from None
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(handle.retire() for handle in handles))
