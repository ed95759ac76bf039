"""The files under `faults/`, from which `asyncrl reproduce` repeats a fault.

`fault-N.pickle` has the fault and its env's journal, and names an `env-DIGEST.pickle`, which says how the env was
built, but for the secrets that `config.yaml` holds. Both may hold what the user passed to the env, so only their
owner can read them.
"""

import contextlib
import hashlib
import os
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from asyncrl.config.secrets import secret_values
from asyncrl.config.sources import from_file
from asyncrl.config.templates import KeyPath, expand, map_leaves
from asyncrl.context import Context
from asyncrl.errors import ConfigError, Fault
from asyncrl.files import replacing
from asyncrl.process.system import quote
from asyncrl.recipe import EnvRecipe
from asyncrl.storage import layout
from asyncrl.usercode.snapshot import Snapshot

_MOST_FILES, _MOST_BYTES = 300, 200 << 20
#: After so many faults, of the repeats between two writes only the last is kept.
_ALL_KEPT = 200
_MOST_KINDS = 50
_KWARGS = ("kwargs",)
_DEADLINES = ("start_timeout_s", "reset_timeout_s", "step_timeout_s")


@dataclass(frozen=True)
class StoredFault:
    number: int
    fault: Fault
    journal: bytes
    recipe: EnvRecipe
    deadlines: dict[str, float]
    cwd: str


class FaultFiles:
    """`keep` numbers a fault at once, and `write` stores later what `take` gave. The folder is made when needed."""

    def __init__(self, folder: Callable[[], Path]) -> None:
        self._folder = folder
        self._last: int | None = None
        self._count = 0
        #: The number of the first fault of each kind, whose report is the one that is shown.
        self._firsts: dict[tuple[str, ...], int] = {}
        self._waiting: list[StoredFault] = []
        self._latest: list[StoredFault] = []

    def keep(self, fault: Fault, context: Context) -> Fault:
        assert fault.journal is not None
        if self._last is None:
            self._last = max(_numbers(self._folder() / layout.FAULTS), default=0)
        self._last, self._count = self._last + 1, self._count + 1
        command = f"asyncrl reproduce {quote(str(self._folder()))} {self._last}"
        kept = replace(fault, journal=None, reproduce=command)
        deadlines = {name: getattr(context.config.workers, name) for name in _DEADLINES}
        stored = StoredFault(self._last, kept, fault.journal, context.recipe, deadlines, context.cwd)
        is_first = (
            len(self._firsts) < _MOST_KINDS and self._firsts.setdefault(fault.signature, self._last) == self._last
        )
        if is_first or self._count <= _ALL_KEPT:
            self._waiting.append(stored)
        else:
            self._latest = [stored]
        self._redact = context.events.redact
        return kept

    def keep_now(self, fault: Fault, context: Context) -> Fault:
        """`keep` and `write` in one, for a command that has no run directory to write. It blocks."""
        kept = self.keep(fault, context)
        try:
            self.write(self._folder() / layout.FAULTS, self.take())
        except OSError:
            return replace(kept, reproduce="")
        return kept

    def take(self) -> list[StoredFault]:
        taken = self._waiting + self._latest
        self._waiting, self._latest = [], []
        return taken

    def write(self, folder: Path, faults: list[StoredFault]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        env_files = {id(stored.recipe): stored.recipe for stored in faults}
        names = {key: _write_recipe(folder, recipe) for key, recipe in env_files.items()}
        for stored in faults:
            fields = {"format": layout.FORMAT, **vars(stored), "recipe": names[id(stored.recipe)]}
            fields["fault"] = vars(stored.fault.scrubbed(self._redact))
            with replacing(folder / f"fault-{stored.number}.pickle", sync=False, mode=0o600) as file:
                pickle.dump(fields, file)
        self._prune(folder)

    def _prune(self, folder: Path) -> None:
        shown, size = set(self._firsts.values()), 0
        numbers = sorted(_numbers(folder), reverse=True)
        for rank, number in enumerate(numbers[:1] + sorted(numbers[1:], key=lambda number: number not in shown)):
            with contextlib.suppress(OSError):
                path = folder / f"fault-{number}.pickle"
                size += path.stat().st_size
                if rank and (rank >= _MOST_FILES or size > _MOST_BYTES):
                    path.unlink()


def read(run_dir: Path, number: int | None) -> StoredFault:
    """That fault, or the latest. Reading it runs whatever code the files name."""
    folder = run_dir / layout.FAULTS
    if not (numbers := sorted(_numbers(folder))):
        raise ConfigError(f"{run_dir} holds no fault of an env's to reproduce.")
    if number is not None and number not in numbers:
        kept = f"{len(numbers)} from {numbers[0]} to {numbers[-1]}"
        raise ConfigError(f"Fault {number} is not among those that {run_dir} keeps, which are {kept}.")
    try:
        fields = pickle.loads((folder / f"fault-{number or numbers[-1]}.pickle").read_bytes())
        if fields.pop("format") > layout.FORMAT:
            raise ConfigError(f"{folder} was written by a newer asyncrl.")
        recipe = _read_recipe(folder / fields["recipe"])
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise ConfigError(f"The fault in {folder} cannot be read: {error}") from None
    return StoredFault(**{**fields, "fault": Fault(**fields["fault"]), "recipe": recipe})


def _numbers(folder: Path) -> list[int]:
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208
    return [int(found[1]) for name in names if (found := re.fullmatch(r"fault-(\d+)\.pickle", name))]


def _write_recipe(folder: Path, recipe: EnvRecipe) -> str:
    """Without the run's pinned source, so that a fix or a print in the env's file takes effect."""
    fields = {**vars(recipe), "code": recipe.code.folders, "secrets": {}}
    if recipe.unexpanded:
        fields["payload"] = b""
        fields["unexpanded"], fields["secrets"] = _without_secrets(recipe.unexpanded, folder.parent)
    data = pickle.dumps(fields)
    path = folder / f"env-{hashlib.sha256(data).hexdigest()[:16]}.pickle"
    if not path.exists():
        with replacing(path, sync=False, mode=0o600) as file:
            file.write(data)
    return path.name


def _read_recipe(path: Path) -> EnvRecipe:
    import cloudpickle

    fields: dict[str, Any] = pickle.loads(path.read_bytes())
    fields["code"] = pickle.loads(pickle.dumps(Snapshot(folders=fields["code"])))  # which puts them on the path
    places = fields.pop("secrets")
    if fields["unexpanded"]:
        known = _secrets_of_run(path.parent.parent)
        if missing := [place for place in places.values() if place not in known]:
            raise ConfigError(f"The env needs {'.'.join(map(str, missing[0]))} from the run's {layout.CONFIG}.")
        env = map_leaves(
            pickle.loads(fields["unexpanded"]), lambda at, value: known[places[at]] if at in places else value, _KWARGS
        )
        expanded, _, unset = expand({"env": env})
        if unset:
            raise ConfigError(f"The env needs the environment variable {next(iter(unset.values()))}, which is not set.")
        fields["payload"], fields["unexpanded"] = cloudpickle.dumps(expanded["env"]), cloudpickle.dumps(env)
    return EnvRecipe(**fields)


def _without_secrets(unexpanded: bytes, run_dir: Path) -> tuple[bytes, dict[KeyPath, KeyPath]]:
    """Leave out the secrets that the run's config file holds, and say where in it each one is."""
    import cloudpickle

    env, known = pickle.loads(unexpanded), {value: place for place, value in _secrets_of_run(run_dir).items()}
    places = {at: known[value] for at, value in secret_values(env, _KWARGS).items() if value in known}
    return cloudpickle.dumps(map_leaves(env, lambda at, value: None if at in places else value, _KWARGS)), places


def _secrets_of_run(run_dir: Path) -> dict[KeyPath, Any]:
    path = run_dir / layout.CONFIG
    return secret_values(from_file(path, limited=False)) if path.exists() else {}
