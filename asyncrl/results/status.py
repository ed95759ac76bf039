"""Finding runs, and their status as their files give it. It imports little, so that `asyncrl status` is quick."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from asyncrl.errors import CheckpointError, Fault
from asyncrl.process.system import quote
from asyncrl.storage import checkpoints
from asyncrl.storage.layout import LOGS, RECORD, STATUS, SUMMARY, TENSORBOARD, is_live, read_json

_FULL_BYTES = 64 << 10


def find_runs(root: Path) -> list[Path]:
    """The run directories at and under `root`. Links are followed, and hidden folders are not entered."""
    found, seen = [], set()
    for folder, below, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            below.clear()
            continue
        seen.add(real)
        skipped = (LOGS, TENSORBOARD, checkpoints.FOLDER) if RECORD in files else ()
        below[:] = sorted(name for name in below if name not in skipped and not name.startswith("."))
        if RECORD in files:
            found.append(Path(folder))
    return found


def stored_status(folder: Path) -> dict[str, Any]:
    was_live = is_live(folder)
    if (status := read_json(folder / STATUS)) is None:
        if summary := read_json(folder / SUMMARY):
            return summary
        status = {"state": "starting", "steps": 0, "workers": [], "learner": {}, "dir": str(folder)}
    if was_live or is_live(folder):
        return status
    with contextlib.suppress(OSError):  # it may have been killed between writing its summary and removing its status
        if (folder / SUMMARY).stat().st_mtime_ns >= (folder / STATUS).stat().st_mtime_ns:
            return read_json(folder / SUMMARY) or status
    advice = f"Continue it with: asyncrl run --resume --dir {quote(str(folder))}"
    error = Fault("killed", "ended with no summary: it was killed, or its machine went down", advice=advice)
    if shutil.disk_usage(folder).free < _FULL_BYTES:
        error = Fault("disk", "ended with no summary", "its disk is full", advice=f"Make room there. {advice}")
    with contextlib.suppress(CheckpointError):  # on a full disk, the last status may be far older than the checkpoint
        if (saved := checkpoints.find(folder)[0]).steps > status["steps"]:
            status |= {"steps": saved.steps, "checkpoint": {"path": str(saved.path), "steps": saved.steps}}
    for child in (*status["workers"], status["learner"], status.get("inference"), status.get("evaluator")):
        if child:
            child["state"] = "stopped"
    return {**status, "state": "failed", "error": error.to_json(), "waiting_for": None, "eta_s": None}
