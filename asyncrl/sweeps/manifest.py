"""A sweep's directory, and `sweep.json` in it, by which the same command finds its runs again. All of it blocks."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

from asyncrl.config.changes import changes
from asyncrl.errors import ConfigError
from asyncrl.files import replacing
from asyncrl.results.groups import shown
from asyncrl.results.record import as_json
from asyncrl.storage import layout
from asyncrl.storage.locking import discard_untrained, take_lock
from asyncrl.sweeps.space import Point, Space

_LONGEST_NAME = 80


class Manifest:
    def __init__(self, folder: Path, space: Space, search: dict[str, Any] | None, spare_env_index: int) -> None:
        """Take the directory. `search` describes what a search looks for, and is None for a grid."""
        self.folder, self._space = folder, space
        if (folder / layout.RECORD).exists():
            raise ConfigError(f"{folder} holds a single run. Choose another --dir for the sweep.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = take_lock(folder, "sweep")
        except OSError as error:
            raise ConfigError(f"Cannot use {error.filename} for the sweep: {error.strerror}.") from None
        try:
            earlier = self._earlier(search)
        except BaseException:
            self.close()
            raise
        self._swept = list(dict.fromkeys([*space.axes, *earlier["swept"]]))
        self._constants = {"format": layout.FORMAT, "search": search, "spare_env_index": spare_env_index}
        #: The given settings of each run by dotted key, under the name of its folder.
        self._runs: dict[str, dict[str, Any]] = earlier["runs"]
        self._names: dict[str, str] = {self._identity(settings): name for name, settings in self._runs.items()}
        self.trials: list[dict[str, Any]] = earlier["trials"]

    def close(self) -> None:
        self._lock.close()

    def folder_of(self, point: Point, name: str | None = None) -> Path:
        """Where the run with these values is, or is to be. By default a new folder is named after the values."""
        settings = as_json(self._space.stored(point))
        if (identity := self._identity(settings)) not in self._names:
            stem = name or self._name_for(settings)
            names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
            taken = {other.lower() for other in self._runs}  # some file systems ignore case
            free = next(x for x in names if x.lower() not in taken and not (self.folder / x).exists())
            self._names[identity], self._runs[free] = free, settings
        return self.folder / self._names[identity]

    def save(self) -> None:
        content = {**self._constants, "swept": self._swept, "runs": self._runs, "trials": self.trials}
        self.write(layout.SWEEP, json.dumps(content, indent=1) + "\n")

    def write(self, name: str, text: str) -> None:
        try:
            with replacing(self.folder / name) as file:
                file.write(text.encode())
        except OSError as error:
            raise ConfigError(f"Cannot write {self.folder / name}: {error.strerror}.") from None

    def _earlier(self, search: dict[str, Any] | None) -> dict[str, Any]:
        """What the directory's sweep has recorded, if this is the same sweep. A grid may gain values."""
        earlier = layout.read_json(self.folder / layout.SWEEP)
        if earlier is None or not earlier["runs"]:
            if earlier is None and (taken := [x for x in (layout.BEST, layout.PLOT) if (self.folder / x).exists()]):
                raise ConfigError(f"{self.folder} holds {taken[0]}, which a sweep would overwrite. Choose another.")
            return {"swept": [], "runs": {}, "trials": []}
        swept = [*earlier["swept"], *self._space.axes]
        before, now = next(iter(earlier["runs"].values())), as_json(self._space.stored(self._space.extremes()[0]))
        differences = [sentence for key, sentence in changes(before, now).items() if not _is_under(key, swept)]
        if (earlier["search"] is None) != (search is None):
            differences.append("it was a grid" if search else "it was a search, with --trials")
        elif search:
            differences += changes(earlier["search"], search).values()
        if not differences:
            return earlier
        if not any((self.folder / name / layout.METRICS).exists() for name in earlier["runs"]):
            for name in earlier["runs"]:  # nothing was trained, so a mistake is being corrected
                discard_untrained(self.folder / name)
            return {"swept": [], "runs": {}, "trials": []}
        listed = "".join(f"\n  {sentence}" for sentence in differences)
        raise ConfigError(f"{self.folder} holds another sweep:{listed}\nRepeat its command, or choose another --dir.")

    def _identity(self, settings: dict[str, Any]) -> str:
        return json.dumps({key: x for key, x in settings.items() if _is_under(key, self._swept)}, sort_keys=True)

    def _name_for(self, settings: dict[str, Any]) -> str:
        def part(key: str) -> str:
            value = "-".join(re.findall(r"[\w.+-]+", shown(settings[key]).rpartition(".py:")[2])).rstrip(".")
            return re.sub(r"[^\w-]", "", key.rpartition(".")[2]) + f"={value}"

        swept = "_".join(part(key) for key in settings if key != "seed" and _is_under(key, self._swept))
        seed = part("seed") if "seed" in self._swept and "seed" in settings else ""
        return "_".join(filter(None, [swept[:_LONGEST_NAME].rstrip("."), seed])) or "run"


def _is_under(key: str, sections: list[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
