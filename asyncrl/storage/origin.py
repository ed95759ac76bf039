"""Where a run's code was when it was stored, and where it is after the project has been moved or copied."""

import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from asyncrl.config.sources import Settings, from_text, map_code
from asyncrl.config.stored import dump
from asyncrl.errors import ConfigError
from asyncrl.storage import layout
from asyncrl.storage.checkpoints import Checkpoint


@dataclass(frozen=True)
class Origin:
    """The run's directory, the working directory and the folders that the user's modules were imported from."""

    dir: str | None = None
    cwd: str | None = None
    folders: list[str] = field(default_factory=list)

    @classmethod
    def of_run(cls, run_dir: Path) -> Origin:
        """What the run's last invocation recorded. Format 1 has only the directory, in its last status."""
        if origin := (layout.read_json(run_dir / layout.RECORD) or {}).get("origin"):
            return cls(**origin)
        with contextlib.suppress(ConfigError):
            status = layout.read_json(run_dir / layout.SUMMARY) or layout.read_json(run_dir / layout.STATUS)
            return cls(status["dir"] if status else None)
        return cls()

    def relocate(self, settings: Settings, run_dir: Path | None) -> tuple[Settings, list[str]]:
        """The settings and the folders for a run that is now in `run_dir`."""

        def moved(reference: Any) -> Any:
            source, _, name = reference.rpartition(":") if isinstance(reference, str) else ("", "", "")
            return f"{self._locate(source, run_dir)}:{name}" if source.endswith(".py") else reference

        return map_code(settings, moved), [self._locate(folder, run_dir) for folder in self.folders]

    def _locate(self, old: str, run_dir: Path | None) -> str:
        """Code that moved with the run comes before the original, which a copied project leaves in place."""
        places = (_same_way(old, self.dir, run_dir), Path(old), _same_way(old, self.cwd, Path.cwd()))
        return next((str(place) for place in places if place and place.exists()), old)


def relocated(checkpoint: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """The checkpoint with its settings naming the user's files where they are now, and the folders to import from."""
    stored = from_text(checkpoint.meta["config"])
    origin = Origin(**checkpoint.meta.get("origin", {}))
    if origin.dir is None and checkpoint.run_dir:
        origin = Origin.of_run(checkpoint.run_dir)
    settings, folders = origin.relocate(stored, checkpoint.run_dir)
    if settings != stored:
        checkpoint = replace(checkpoint, meta={**checkpoint.meta, "config": dump(settings)})
    return checkpoint, folders


def _same_way(path: str, old_start: str | None, new_start: Path | None) -> Path | None:
    """Where the way from `old_start` to `path` leads from `new_start`, if the folders that it climbs moved as one."""
    if old_start is None or new_start is None:
        return None
    try:
        way = Path(os.path.relpath(path, old_start))
    except ValueError:  # they are on different drives
        return None
    # From `runs/a` to `elsewhere/b` only the run has moved, and a file of the same name there is someone else's.
    climbed, new_start = way.parts.count(".."), new_start.resolve()
    if climbed > 1 and Path(old_start).parts[-climbed:-1] != new_start.parts[-climbed:-1]:
        return None
    return (new_start / way).resolve()
