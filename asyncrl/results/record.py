"""One run as others read it: its status, its settings with the secrets masked, and how it was started."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.changes import flatten
from asyncrl.config.secrets import masked
from asyncrl.config.sources import Settings, from_text
from asyncrl.config.templates import map_leaves
from asyncrl.config.validate import known_keys
from asyncrl.errors import CheckpointError, ConfigError
from asyncrl.results.status import stored_status
from asyncrl.storage import checkpoints, layout


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    status: dict[str, Any]
    #: By dotted key, as strict JSON.
    settings: dict[str, Any]
    #: The keys that the user set. Format 1 does not say, so there they are all.
    given: frozenset[str]
    #: The keys that `auto` filled in for the machine.
    chosen: frozenset[str]
    provenance: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path, status: dict[str, Any] | None = None) -> RunRecord:
        try:
            record = layout.read_json(folder / layout.RECORD) or {}
            if record["format"] > layout.FORMAT:
                raise ConfigError(f"{folder} has format {record['format']}, which needs a newer asyncrl.")
            settings = _settings_in(folder)
            settings |= {key: value for key, value in _defaults().items() if key not in settings}
            given = frozenset([*record.get("given", settings), *record.get("replaced", ())])
            chosen = frozenset(key for key, value in record["chosen"].items() if settings.get(key) == value)
            return cls(folder, status or stored_status(folder), settings, given, chosen, record.get("provenance", []))
        except (OSError, CheckpointError, KeyError, TypeError, AttributeError, UnicodeError) as error:
            raise ConfigError(f"Cannot read the run in {folder}: {type(error).__name__}: {error}") from None


def as_json(settings: Settings) -> dict[str, Any]:
    """Settings by dotted key. A tuple becomes a list, and a date or a number that is not finite becomes text."""
    return dict(json.loads(json.dumps(flatten(settings), default=str, skipkeys=True), parse_constant=str))


def _settings_in(folder: Path) -> dict[str, Any]:
    try:
        text = (folder / layout.CONFIG).read_text("utf-8")
    except PermissionError, FileNotFoundError:  # one that holds a secret is for its owner alone
        text = checkpoints.find(folder)[0].meta["config"]
    # Parsing YAML is slow, and runs have most sections in common, so each section is parsed once.
    try:
        sections = [_parsed(section) for section in re.split(r"(?m)^(?=\w+:)", text)]
    except ConfigError:  # after an edit by hand, a section may not stand alone
        sections = [_parsed(text)]
    return {key: value for section in sections for key, value in section.items()}


@functools.lru_cache(4096)
def _parsed(text: str) -> dict[str, Any]:
    return as_json(map_leaves(from_text(text) or {}, masked))


@functools.cache
def _defaults() -> dict[str, Any]:
    """For the settings that are newer than a run. Those under `algo` depend on the algorithm."""
    fields = {key: field for key, field in known_keys().items() if field.description and not field.is_required()}
    return as_json({key: field.default for key, field in fields.items() if not key.startswith("algo.")})
