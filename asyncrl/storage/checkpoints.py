"""Checkpoint files: a zip of `meta.json` and `state.pt`. Finding and verifying one needs no torch."""

import contextlib
import json
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from asyncrl.errors import CheckpointError
from asyncrl.files import replacing

FORMAT = 2
FOLDER = "checkpoints"
BEST = "best.ckpt"
#: While a run is live: the state under evaluation, the one with the highest training return, and room for the last.
CANDIDATE, PEAK, RESERVE = ".candidate.ckpt", ".peak.ckpt", ".reserve"
_REQUESTED = "-requested.ckpt"


@dataclass(frozen=True)
class Checkpoint:
    """`meta` holds the config, spaces and progress; `state` is tensors, as `torch.save` writes them."""

    path: Path
    meta: dict[str, Any]
    state: bytes

    @property
    def steps(self) -> int:
        return int(self.meta["progress"]["steps"])

    @property
    def run_dir(self) -> Path | None:
        """None for a file that has been taken out of its run."""
        folder = self.path.absolute().parent
        return folder.parent if folder.name == FOLDER else None

    def copy_as_periodic(self) -> None:
        meta = {key: value for key, value in self.meta.items() if key not in ("evaluation", "training_return")}
        replace(self, path=path_for(self.path.parent, self.steps), meta=meta).write()

    def write(self, room: Path | None = None) -> None:
        with replacing(self.path, room=room) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo("meta.json"), json.dumps({**self.meta, "format": FORMAT}))
            archive.writestr(zipfile.ZipInfo("state.pt"), self.state)


def path_for(folder: Path, steps: int, *, requested: bool = False) -> Path:
    return folder / f"step-{steps:012d}{_REQUESTED if requested else '.ckpt'}"


def listing(folder: Path) -> list[Path]:
    """The periodic and the requested checkpoints, newest first."""
    return sorted(folder.glob("step-*.ckpt"), reverse=True)


def prunable(folder: Path) -> list[Path]:
    """The periodic checkpoints, newest first."""
    return [path for path in listing(folder) if not path.name.endswith(_REQUESTED)]


def resumable(folder: Path) -> list[Path]:
    """What a run can go on from, newest first. The best counts only when nothing else is left."""
    return listing(folder) or list(folder.glob(BEST))


def prune(folder: Path, keep: int) -> None:
    for path in prunable(folder)[keep:]:
        with contextlib.suppress(PermissionError):  # a reader may have it open; it goes next time
            path.unlink()


def read(path: Path) -> Checkpoint:
    """Read one file. The zip's checksums reveal damage anywhere in it."""
    try:
        with zipfile.ZipFile(path) as archive:
            meta, state = json.loads(archive.read("meta.json")), archive.read("state.pt")
        version = meta["format"]
    except (OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from None
    if version not in range(1, FORMAT + 1):
        raise NewerFormat(f"{path} has format {version}, and this asyncrl reads 1 to {FORMAT}. Upgrade asyncrl.")
    return Checkpoint(path, meta, state)


def newest(folder: Path) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The newest checkpoint that loads, if there are any, and what is wrong with each newer one."""
    damaged: dict[Path, str] = {}
    for path in resumable(folder):
        try:
            return read(path), damaged
        except NewerFormat:
            raise
        except CheckpointError as error:
            damaged[path] = str(error)
    if damaged:
        raise CheckpointError("No checkpoint loads:\n  " + "\n  ".join(damaged.values()))
    return None, damaged


def find(path: Path, *, best: bool = False) -> tuple[Checkpoint, dict[Path, str]]:
    """The checkpoint that a user means by `path`, a run directory or a file, and the damaged ones passed over."""
    if path.is_file():
        return read(path), {}
    if best:
        if not (path / FOLDER / BEST).exists():
            raise CheckpointError(f"{path} has no best checkpoint. A run writes one with its first checkpoint.")
        return read(path / FOLDER / BEST), {}
    checkpoint, damaged = newest(path / FOLDER)
    if checkpoint is None:
        raise CheckpointError(f"{path} holds no checkpoint.")
    return checkpoint, damaged


class NewerFormat(CheckpointError):
    """Not damage: falling back to an older checkpoint would throw good work away."""
