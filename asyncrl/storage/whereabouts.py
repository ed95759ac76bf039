"""Following a run directory that is renamed or moved while its run is live."""

import contextlib
import os
from pathlib import Path
from typing import IO

import psutil

from asyncrl.storage import layout


def current_path(last_known: Path, lock: IO[bytes]) -> Path:
    """Where the directory is whose lock file this process has open. If it was deleted, that is where it was."""
    held = os.fstat(lock.fileno())

    def is_held(path: Path) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(held, path.stat())
        return False

    if is_held(last_known / layout.LOCK):
        return last_known
    if not held.st_nlink:
        if (last_known / layout.LOCK).exists():  # another run has taken the name since, and the two must not mix
            (last_known := last_known.with_name(f"{last_known.name}-{held.st_ino}")).mkdir(exist_ok=True)
        return last_known
    open_files = (Path(file.path) for file in psutil.Process().open_files())
    return next((path.parent for path in open_files if is_held(path)), last_known)
