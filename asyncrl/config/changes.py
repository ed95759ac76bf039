"""How one set of stored settings differs from another."""

import reprlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from asyncrl.config.secrets import masked
from asyncrl.config.templates import map_leaves

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200
_ABSENT = "not set"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """A sentence for each dotted key whose value differs. Neither a secret nor the folder of a file counts."""
    old, new = (flatten(map_leaves(dict(settings), masked)) for settings in (before, after))
    return {
        key: f"{key} was {_shown(old, key)} and is now {_shown(new, key)}"
        for key in old | new
        if (key in old, _essence(old.get(key))) != (key in new, _essence(new.get(key)))
    }


def brief(value: Any) -> str:
    return _BRIEF.repr(value)


def _shown(values: dict[str, Any], key: str) -> str:
    return brief(values[key]) if key in values else _ABSENT


def _essence(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _essence(below) for key, below in value.items()}
    if isinstance(value, list | tuple):  # format 1 stored tuples as lists
        return [_essence(below) for below in value]
    if isinstance(value, str) and ".py:" in value:
        return PurePath(value).name
    return value if value == value else "nan"
