"""Names of the user's code: `module:attribute` and `path/to/file.py:attribute`."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import os
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl.errors import ConfigError

#: On a cluster's node: the folder that holds copies of the user's files, under their whole paths.
MIRROR_VARIABLE = "ASYNCRL_MIRROR"


def anchor(reference: str, folder: Path) -> str:
    """Make a file reference absolute, so that it means the same from any working directory."""
    source, _, name = reference.rpartition(":")
    return f"{(folder / Path(source).expanduser()).resolve()}:{name}" if source.endswith(".py") else reference


def load(reference: str | Callable[..., Any]) -> Callable[..., Any]:
    """Import what `reference` names. A name that does not exist is a ConfigError; the code's own errors pass."""
    if callable(reference):
        return reference
    source, _, name = reference.rpartition(":")
    if not source:
        raise ConfigError(f"{reference!r} names no callable. Write module:name or path/to/file.py:name.")
    module = load_module(source)
    try:
        found: Any = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ConfigError(f"{source} has no {name!r}.{suggest(name, dir(module))}") from None
    if not callable(found):
        raise ConfigError(f"{reference} is a {type(found).__name__}. Name a class or a function.")
    return found  # type: ignore[no-any-return]


def load_module(source: str) -> ModuleType:
    if source.endswith(".py"):
        mirror = os.environ.get(MIRROR_VARIABLE)
        return _load_file(mirrored(Path(mirror), Path(source)) if mirror else Path(source))
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"There is no module {source!r}. Install it, or name its file: path/to/file.py.") from None


def mirrored(mirror: Path, path: Path) -> Path:
    return mirror.joinpath(*path.parts[1:])


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    # As for a script, its neighbours can be imported. Under its own name, multiprocessing finds it again.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = path.stem
    taken = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    if taken is None or taken.origin != str(path):
        name = f"asyncrl_user_{zlib.crc32(bytes(path)):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        # Its neighbours come first only while it loads, or one of them could shadow a module that we need later.
        sys.path.insert(0, str(path.parent))
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(str(path.parent))
    return sys.modules[name]
