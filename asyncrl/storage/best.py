"""Which checkpoint is the best. Its score is stored inside it, so the two cannot disagree after a crash."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

from asyncrl.errors import CheckpointError
from asyncrl.files import patiently
from asyncrl.storage import checkpoints

#: A training return over too few episodes to judge by, one over enough, an evaluation and a rating, lowest first.
_GUESS, _TRAINING, _EVALUATION, _RATING = range(4)


def rank(meta: dict[str, Any]) -> tuple[float, ...]:
    # In self-play, an evaluation against itself says nothing, and the returns from before the first rating say little.
    if rating := meta.get("progress", {}).get("infos", {}).get("rating"):
        return _RATING, meta.get("training_return") or rating[-1]
    if result := meta.get("evaluation"):
        failed = result.get("failed", 0)
        return _EVALUATION, -failed / (failed + len(result["returns"])), result["return_mean"]
    if (score := meta.get("training_return")) is not None:
        return _TRAINING, score
    return (_GUESS,)


def is_new_best(folder: Path, meta: dict[str, Any]) -> bool:
    with contextlib.suppress(CheckpointError):
        return rank(meta) >= rank(checkpoints.read(folder / checkpoints.BEST).meta)
    return True


def consider_peak(folder: Path) -> None:
    """If the learner has left the state with its highest training return, make that the best or drop it."""
    if (peak := folder / checkpoints.PEAK).exists():
        with contextlib.suppress(CheckpointError):
            if is_new_best(folder, checkpoints.read(peak).meta):
                patiently(lambda: peak.replace(folder / checkpoints.BEST))
                return
        peak.unlink()


def set_aside(folder: Path, steps: int) -> Path:
    """Move the best checkpoint to a name that nothing overwrites or prunes."""
    names = (f"best-before-step-{steps}{f'-{n}' if n > 1 else ''}.ckpt" for n in itertools.count(1))
    path = next(folder / name for name in names if not (folder / name).exists())
    return patiently(lambda: (folder / checkpoints.BEST).replace(path))
