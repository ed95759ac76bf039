"""What a resumed run tells its user, and what it keeps of the scores so far."""

import contextlib
from pathlib import Path
from typing import Any

from asyncrl.config.changes import brief, changes, flatten
from asyncrl.config.stored import to_plain
from asyncrl.context import Context
from asyncrl.errors import CheckpointError
from asyncrl.storage import best, checkpoints, provenance
from asyncrl.storage.locking import LockedDirectory


def take_stock(locked: LockedDirectory, context: Context, chosen: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Set aside a best checkpoint whose score no longer compares. Returns the message and fields of the event."""
    settings, checkpoint = to_plain(context.config), locked.checkpoint
    if checkpoint is None:
        return f"{locked.path} holds no checkpoint, so training starts again from step 0.", {}
    meta, now = checkpoint.meta, flatten(settings)
    before = flatten(locked.saved)
    # A default that is new in this release, or what `auto` picks for this machine, is not the user's change.
    changed = {
        key: sentence
        for key, sentence in changes(locked.saved, settings).items()
        if key not in chosen
        and before.get(key) != "auto"
        and (key in before or ".kwargs." in key or key.startswith("eval.env."))
    }
    edits = provenance.code_changes(meta, context)
    kept = {key: brief(now[key]) for key in locked.inherited if key in now and key not in changed}
    lines = provenance.stranded_paths(meta, context)
    if checkpoint.path.name == checkpoints.BEST:
        lines.append(f"Only {checkpoints.BEST} is left, so the run goes on from its step, {checkpoint.steps:,}.")
    if context.config.init_from and "init_from" not in locked.inherited:
        lines.append("init_from is not used, as this run has a checkpoint of its own to go on from.")
    if changed or edits:
        lines.append("Changed since the run was saved:\n  " + "\n  ".join([*changed.values(), *edits]))
    if kept:
        lines.append("Taken from the saved settings: " + ", ".join(f"{key}={value}" for key, value in kept.items()))
    if provenance.is_other_env(meta, context, settings):
        lines.append("The env is not the one that earned the returns so far, so those no longer count.")
    if aside := _retire_best(locked, context, settings):
        lines.append(f"The score of the best checkpoint so far no longer compares. It is kept as {aside}.")
    return "\n".join(lines), {"changed": [*changed], "from_saved": [*kept]}


def _retire_best(locked: LockedDirectory, context: Context, settings: dict[str, Any]) -> Path | None:
    assert locked.checkpoint is not None
    folder = locked.path / checkpoints.FOLDER
    with contextlib.suppress(CheckpointError):
        if locked.checkpoint.path.name == checkpoints.BEST:  # it is the only one, and about to be replaced or moved
            locked.checkpoint.copy_as_periodic()
        meta = checkpoints.read(folder / checkpoints.BEST).meta
        other_measure = "evaluation" in meta and provenance.is_other_evaluation(meta, context, settings)
        if other_measure or provenance.is_other_env(meta, context, settings):
            return best.set_aside(folder, locked.checkpoint.steps)
    return None
