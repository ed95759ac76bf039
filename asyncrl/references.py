"""Names of the user's code: `module:attribute` and `path/to/file.py:attribute`."""

import difflib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import zlib
from annotationlib import Format
from collections.abc import Callable, Iterable
from functools import reduce
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.usercode.snapshot import source_of, spec_for

#: On a cluster's node: the folder that holds copies of the user's files, under their whole paths.
MIRROR_VARIABLE = "ASYNCRL_MIRROR"


def anchor(reference: str, folder: Path) -> str:
    """Make a file reference absolute, so that it means the same from any working directory."""
    source, _, name = reference.rpartition(":")
    return f"{(folder / Path(source).expanduser()).resolve()}:{name}" if source.endswith(".py") else reference


def signature(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """The user's annotations may name types that only a type checker imports."""
    return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)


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
    if (source := source_of(path)) is None:
        raise ConfigError(
            f"There is no file {path}. If it has moved, name its new place, as in env.id=path/to/{path.name}:NAME."
        )
    # As for a script, its neighbours can be imported.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    levels = [len(dots) for dots in re.findall(rb"(?m)^[ \t]*from[ \t]+(\.+)[\w. \t]*import\b", source)]
    name = _package_of(path, max(levels)) if levels else _name_for(path.stem, path)
    # Its neighbours come first only while it loads, or one of them could shadow a module that we need later.
    sys.path.insert(0, str(path.parent))
    try:
        return importlib.import_module(name) if levels else _execute(spec_for(name, path))
    finally:
        sys.path.remove(str(path.parent))


def _package_of(path: Path, levels: int) -> str:
    """Load the outermost package around a file that has relative imports, and return the file's name within it."""
    top = path.parents[min(levels, len(path.parents)) - 1]
    while source_of(top.parent / "__init__.py") is not None and top.parent != top:
        top = top.parent
    if source_of(init := top / "__init__.py") is None:
        spec = ModuleSpec(_private_name(top), None, is_package=True)
        spec.submodule_search_locations = [str(top)]
    else:
        if str(top.parent) not in sys.path:
            sys.path.append(str(top.parent))
        spec = spec_for(_name_for(top.name, init), init)
    _execute(spec)
    return ".".join((spec.name, *path.relative_to(top).with_suffix("").parts))


def _name_for(name: str, path: Path) -> str:
    """Its own name if that leads to it, so that multiprocessing and its neighbours find the same module again."""
    taken = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    return name if taken is not None and taken.origin == str(path) else _private_name(path)


def _private_name(path: Path) -> str:
    return f"asyncrl_user_{zlib.crc32(bytes(path)):x}"


def _execute(spec: ModuleSpec) -> ModuleType:
    if spec.name not in sys.modules:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        try:
            if spec.origin and spec.loader:
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
    return sys.modules[spec.name]
