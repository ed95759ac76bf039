"""The runs under one folder, as the board shows them. All of it reads files, and so blocks."""

import contextlib
import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.http import views
from asyncrl.results.comparison import DEFAULT_METRIC, ranked
from asyncrl.results.groups import Group, grouped
from asyncrl.results.record import RunRecord
from asyncrl.results.status import find_runs
from asyncrl.storage import layout
from asyncrl.telemetry.status import ENDED

_LISTED = ("state", "reason", "steps", "total_steps", "return_mean", "restarts", "outage")
_READ = (layout.STATUS, layout.SUMMARY, layout.CONFIG, layout.RECORD)


class Shelf:
    """A request names a run by an id from `listing`, and never by a path."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self._folders: dict[str, Path] = {}
        self._records: dict[Path, tuple[object, RunRecord]] = {}

    def listing(self) -> dict[str, Any]:
        self._scan()
        records, unreadable = [], []
        for folder in self._folders.values():
            try:
                records.append(self._record(folder))
            except (ConfigError, OSError) as error:
                unreadable.append(str(error))
        runs = [
            {
                "id": _id_of(run.folder),
                "name": self._name_of(run.folder),
                "label": group.label,
                "changed": max(_modified(run.folder / name) for name in _READ),
                "silent_s": _silent_s(run),
                **{key: run.status.get(key) for key in _LISTED},
            }
            for group in grouped(records)
            for run in group.runs
        ]
        return {"name": self._root.resolve().name, "runs": runs, "unreadable": unreadable}

    def folder(self, run_id: str) -> Path | None:
        if run_id not in self._folders:
            self._scan()
        return self._folders.get(run_id)

    def run_view(self, folder: Path) -> dict[str, Any]:
        run = self._record(folder)
        return views.run_view(folder, run.status, run.settings) | {
            "name": self._name_of(folder),
            "silent_s": _silent_s(run),
            "serves_http": (folder / layout.HTTP).exists(),
        }

    def comparison(self, ids: Sequence[str], span: views.Span, metric: str, *, by_seed: bool) -> dict[str, Any]:
        """A series for each group of seeds or, with `by_seed`, for each run."""
        records = []
        for folder in filter(None, map(self._folders.get, ids)):
            with contextlib.suppress(ConfigError, OSError):  # the listing reports it
                records.append(self._record(folder))
        groups = grouped(records)
        if by_seed:
            groups = [
                Group(group.settings | {"seed": run.settings.get("seed")}, [run])
                for group in groups
                for run in group.runs
            ]
        places = {id(group): place for place, group in enumerate(groups)}
        scores = ranked(groups, metric or DEFAULT_METRIC)
        series = [
            {
                **score.to_json(),
                "label": self._name_of(score.group.runs[0].folder) if by_seed else score.group.label,
                "ids": [_id_of(run.folder) for run in score.group.runs],
                "place": places[id(score.group)],  # which gives a colour that stays when the ranks change
            }
            for score in scores
        ]
        folders = [[run.folder for run in score.group.runs] for score in scores]
        return {"series": series, "charts": views.charts(folders, span)}

    def _scan(self) -> None:
        self._folders = {_id_of(folder): folder for folder in find_runs(self._root)}

    def _name_of(self, folder: Path) -> str:
        return folder.resolve().name if folder == self._root else folder.relative_to(self._root).as_posix()

    def _record(self, folder: Path) -> RunRecord:
        version = [layout.is_live(folder), *(_modified(folder / name) for name in _READ)]
        if folder not in self._records or self._records[folder][0] != version:
            self._records[folder] = version, RunRecord.read(folder)
        return self._records[folder][1]


def _id_of(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:10]


def _modified(path: Path) -> float:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_mtime
    return 0.0


def _silent_s(run: RunRecord) -> float:
    """A live run writes its status twice a second, unless it is suspended."""
    written = 0.0 if run.status["state"] in ENDED else _modified(run.folder / layout.STATUS)
    return round(time.time() - written, 1) if written else 0.0
