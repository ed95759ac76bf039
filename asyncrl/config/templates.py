"""`${env:NAME}` in settings: expanded for use, and kept unexpanded in all that is stored or shown."""

import os
import re
from collections.abc import Callable
from typing import Any

KeyPath = tuple[str | int, ...]
_PATTERN = re.compile(r"\$\{env:([^}]*)\}")


def map_leaves(tree: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    if type(tree) is dict:
        return {key: map_leaves(value, change, (*path, key)) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, change, (*path, i)) for i, value in enumerate(tree))
    return change(path, tree)


def expand(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[KeyPath, str], dict[KeyPath, str]]:
    """Return the expanded settings, the templates that they held, and any unset variable, both by path."""
    templates, unset = {}, {}

    def change(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, str) or not (names := _PATTERN.findall(value)):
            return value
        templates[path] = value
        if missing := [name for name in names if name not in os.environ]:
            unset[path] = missing[0]
        return _PATTERN.sub(lambda match: os.environ.get(match[1], ""), value)

    return map_leaves(settings, change), templates, unset


def restore(settings: dict[str, Any], templates: dict[KeyPath, str]) -> dict[str, Any]:
    return dict(map_leaves(settings, lambda path, value: templates.get(path, value)))


def variables_in(text: str) -> list[str]:
    return _PATTERN.findall(text)
