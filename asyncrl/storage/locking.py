"""Taking a run directory, new or to resume, and working out the run's settings. All of it blocks."""

import contextlib
import itertools
import re
import secrets
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from asyncrl import extras
from asyncrl.config import Config
from asyncrl.config.algorithms import BUILT_IN, settings_for
from asyncrl.config.changes import flatten
from asyncrl.config.schema import ModelConfig
from asyncrl.config.sources import Settings, from_file, from_text, merge, nest
from asyncrl.config.stored import to_plain
from asyncrl.config.validate import known_keys, validate
from asyncrl.errors import ConfigError
from asyncrl.process.system import try_lock
from asyncrl.storage import checkpoints, layout
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.initial import starting_point
from asyncrl.storage.origin import Origin, relocated

_OURS = (layout.CONFIG, layout.METRICS, layout.EVENTS, layout.STATUS, layout.SUMMARY, layout.HTTP, layout.RECORD)
_OUR_FOLDERS = (layout.LOGS, checkpoints.FOLDER, layout.TENSORBOARD, layout.FAULTS)


@dataclass
class LockedDirectory:
    """Nothing that was in the directory has been changed yet."""

    path: Path
    lock: IO[bytes]
    config: Config
    created: list[Path]
    fresh: bool
    invocation: int = 0
    checkpoint: Checkpoint | None = None
    damaged: dict[Path, str] | None = None
    #: The keys that were changed while the run was live, each with the value that it had before.
    replaced: dict[str, Any] = field(default_factory=dict)
    #: The dotted keys that the user has set, in this invocation or an earlier one.
    given: list[str] = field(default_factory=list)
    #: For a resume: the saved settings, the given keys that only they supply, and the folders to import from.
    saved: Settings = field(default_factory=dict)
    inherited: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    #: How each invocation was started, unless that was just as the one before.
    provenance: list[dict[str, Any]] = field(default_factory=list)
    #: What `init_from` names, for a run with no checkpoint of its own. It is held, as its own run may prune it.
    source: Checkpoint | None = None

    def discard(self) -> None:
        """Remove a fresh run that was refused, so that the corrected command finds the place as this one did."""
        if self.fresh:
            _remove_contents(self.path)
            with contextlib.suppress(OSError):
                try:
                    (self.path / layout.LOCK).unlink()
                except PermissionError:  # some file systems remove no open file
                    self.lock.close()
                    (self.path / layout.LOCK).unlink()
                for folder in self.created:
                    folder.rmdir()


def lock_directory(settings: Settings, folder: Path | None, *, resume: bool) -> LockedDirectory:
    if resume and folder is None:
        raise ConfigError("To resume, name the run's directory: --dir DIR, or dir= from Python.")
    try:
        if folder is not None and _holds_run(folder := folder.expanduser().absolute()):
            return _lock_existing(settings, folder, resume)
        if resume and "env" not in settings:
            raise ConfigError(f"{folder} holds no run to resume. Name an env or a config file to start one there.")
        config, source = starting_point(_completed(validate(settings)))
        folder, created = _create(folder, config)
        lock = take_lock(folder)
    except OSError as error:
        raise ConfigError(f"Cannot use {error.filename} for the run: {error.strerror}.") from None
    if taken := [name for name in (*_OURS, *_OUR_FOLDERS) if (folder / name).exists()]:
        lock.close()
        raise ConfigError(f"{folder} already holds {', '.join(taken)}, which a run would overwrite. Choose another.")
    return LockedDirectory(folder, lock, config, created, fresh=True, given=[*flatten(settings)], source=source)


def discard_untrained(folder: Path) -> None:
    """Remove a run that failed before it trained, and leave any files of the user's."""
    if not layout.is_live(folder) and not checkpoints.resumable(folder / checkpoints.FOLDER):
        _remove_contents(folder)
        with contextlib.suppress(OSError):
            (folder / layout.LOCK).unlink()
            folder.rmdir()


def _remove_contents(folder: Path) -> None:
    for name in _OUR_FOLDERS:
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in (*_OURS, layout.RESERVE, layout.SCRAPED):
        (folder / name).unlink(missing_ok=True)


def _holds_run(folder: Path) -> bool:
    return (folder / layout.RECORD).exists() or bool(checkpoints.resumable(folder / checkpoints.FOLDER))


def _lock_existing(settings: Settings, folder: Path, resume: bool) -> LockedDirectory:
    with contextlib.ExitStack() as on_error:
        lock = on_error.enter_context(take_lock(folder))
        if not resume:
            raise ConfigError(f"{folder} already holds a run. Continue it with --resume, or choose another --dir.")
        record = layout.read_json(folder / layout.RECORD) or {"format": layout.FORMAT, "invocation": 0, "chosen": {}}
        if record["format"] not in range(1, layout.FORMAT + 1):
            raise ConfigError(f"{folder} has format {record['format']}, which needs a newer asyncrl.")
        checkpoint, damaged = checkpoints.newest(folder / checkpoints.FOLDER)
        # With nothing to continue, a whole new command starts clean of whatever mistake ended the last one.
        starts_over = checkpoint is None and isinstance(env := settings.get("env"), dict) and "id" in env
        saved, folders = ({}, []) if starts_over else _saved_settings(folder, record, checkpoint)
        if settings.get("seed", 0) is None:
            del settings["seed"]
        replaced = {} if starts_over else _keep_live_changes(settings, record.get("replaced", {}))
        kept = saved if checkpoint or "given" not in record else _without_untouched(saved, record["given"])
        config = _completed(validate(merge(kept, settings)))
        if checkpoint:
            _require_same_effort(saved, config)
        config, source = (config, None) if checkpoint else starting_point(config)
        on_error.pop_all()
    locked = LockedDirectory(folder, lock, config, [], False, record["invocation"] + 1, checkpoint, damaged, replaced)
    now, earlier = flatten(settings), [] if starts_over else record.get("given") or _not_default(saved)
    locked.inherited = [key for key in dict.fromkeys([*earlier, *replaced]) if key not in now]
    locked.given, locked.saved, locked.folders = [*locked.inherited, *now], saved, folders
    locked.provenance = [] if starts_over else record.get("provenance", [])
    locked.source = source
    return locked


def _require_same_effort(saved: Settings, config: Config) -> None:
    before = saved.get("algo", {}).get("effort", "low")
    if getattr(config.algo, "effort", before) != before and config.algo.name in BUILT_IN:
        raise ConfigError(
            f"This run began with algo.effort={before}, which chose its settings once and for all. Change those, such "
            "as algo.minibatch_size, or start a new run."
        )


def _without_untouched(saved: Settings, given: list[str]) -> Settings:
    """A run may have ended before its algorithm chose values for the settings that were left at their defaults."""
    kept = dict(saved)
    for section, kind in (("algo", settings_for(saved.get("algo", {}).get("name"))), ("model", ModelConfig)):
        untouched = {name: x.default for name, x in kind.model_fields.items() if f"{section}.{name}" not in given}
        kept[section] = {name: x for name, x in saved.get(section, {}).items() if untouched.get(name, ...) != x}
    return kept


def _not_default(saved: Settings) -> list[str]:
    """The keys that the user must have set, for a run that has no record of them."""
    defaults = {key: field.default for key, field in known_keys().items()}
    return [
        key
        for key, value in flatten(saved).items()
        if ".kwargs." in key or defaults.get(key, value) not in (value, "auto")
    ]


def _saved_settings(folder: Path, record: dict[str, Any], checkpoint: Checkpoint | None) -> tuple[Settings, list[str]]:
    """The settings to go on from, and the folders that the user's modules are in."""
    if (folder / layout.CONFIG).exists():
        saved = from_file(folder / layout.CONFIG, limited=False)  # a program may have passed large env.kwargs
        saved, folders = Origin.of_run(folder).relocate(saved, folder)
        stored_format = record["format"]
    elif checkpoint:
        checkpoint, folders = relocated(checkpoint)
        saved, stored_format = from_text(checkpoint.meta["config"]), checkpoint.meta["format"]
    else:
        return {}, []
    if stored_format == 1:
        _migrate_format_1(saved)
    # What `auto` chose for the last machine is chosen afresh for this one.
    for key, value in record["chosen"].items():
        section, _, name = key.rpartition(".")
        if (saved.get(section, {}) if section else saved).get(name) == value:
            saved = merge(saved, nest(key, "auto"))
    return saved, folders


def _migrate_format_1(saved: Settings) -> None:
    if (algo := saved.get("algo", {})).get("name") == "a2c":
        algo["value_weight"] = algo["value_weight"] / 2  # it weighed half of the squared error
    if algo.get("name") in ("dqn", "sac"):
        algo.setdefault("relabel_goals", False)
        algo["effort"] = "low"
    saved.setdefault("model", {})["network"] = "plain"
    # Its default would end a run at the first outage. It does not record whether a user chose the same value.
    if saved.get("workers", {}).get("max_restarts") == 10:
        saved["workers"]["max_restarts"] = None


def _keep_live_changes(settings: Settings, replaced: dict[str, Any]) -> dict[str, Any]:
    """A requeued job repeats its first command, which must not undo what was changed since. A new value does."""
    kept = {}
    for key, before in replaced.items():
        section, _, name = key.rpartition(".")
        given = settings.get(section) if section else settings
        if not isinstance(given, dict) or name not in given:
            kept[key] = before
        elif "env" in settings and (given[name] in (before, "auto") or "${" in str(given[name])):
            kept[key] = before
            del given[name]
    return kept


def _completed(config: Config) -> Config:
    if config.log.tensorboard:
        extras.require("tensorboard")
    if config.cluster.address:
        extras.require("ray")
    return config if config.seed is not None else config.updated({"seed": secrets.randbits(31)})


def _create(folder: Path | None, config: Config) -> tuple[Path, list[Path]]:
    name = re.sub(r"[^\w.-]+", "-", to_plain(config)["env"]["id"].rpartition(":")[2].removeprefix("<python"))
    stem = Path("runs", f"{name.strip('-.')[:80]}-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
    for attempt in itertools.count(1):
        path = folder or (stem if attempt == 1 else stem.with_name(f"{stem.name}-{attempt}"))
        created = [place for place in (path, *path.parents) if not place.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.mkdir(exist_ok=folder is not None)
        except FileExistsError:
            if folder is not None:
                raise
        else:
            break
    return path, created


def take_lock(folder: Path, owner: str = "run") -> IO[bytes]:
    file = (folder / layout.LOCK).open("ab")
    for _ in range(10):  # `asyncrl status` holds it for an instant
        if try_lock(file):
            return file
        time.sleep(0.03)
    file.close()
    raise ConfigError(f"{folder} is in use by a live {owner}. Stop that one first, or choose another --dir.")
