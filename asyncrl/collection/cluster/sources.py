"""The user's own source files, for nodes that share no file system with the run."""

from __future__ import annotations

import ast
import contextlib
import os
import pickletools
import sys
from collections.abc import Iterator
from pathlib import Path

import cloudpickle

from asyncrl.collection.cluster.messages import Code
from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.files import own_digest
from asyncrl.recipe import EnvRecipe
from asyncrl.references import MIRROR_VARIABLE, mirrored

_MOST_BYTES = 50 << 20


def gather_code(config: Config, recipe: EnvRecipe) -> Code:
    """The files that the settings name, and whatever they import from beside them or from the script's folder.

    Nothing else is sent: a project's folder may also hold data, runs and keys.
    """
    env, model = config.env, (config.algo.name, config.model.encoder)
    named = [name for name in (env.id, *(wrapper.id for wrapper in env.wrappers), *model) if isinstance(name, str)]
    pending = [Path(source) for name in named if (source := name.rpartition(":")[0]).endswith(".py")]
    script = getattr(sys.modules["__main__"], "__file__", None)
    folders = [*(path.parent for path in pending), Path.cwd(), *([Path(script).resolve().parent] if script else [])]
    # A pickle names the modules that it needs, and so does a `module:name`.
    pickles = (recipe.payload, cloudpickle.dumps(model))
    words = [word for data in pickles for _, word, _ in pickletools.genops(data) if isinstance(word, str)]
    pending += [path for word in words for path in _sources(word.partition(":")[0], folders)]
    files: dict[str, bytes] = {}
    while pending:
        if str(path := pending.pop()) in files:
            continue
        if not path.is_file():
            raise ConfigError(f"There is no file {path}.")
        files[str(path)] = path.read_bytes()
        for name, level in _imports(files[str(path)]):
            pending += _sources(name, list(path.parents)[level - 1 : level] if level else folders)
    if (size := sum(map(len, files.values()))) > _MOST_BYTES:
        raise ConfigError(f"The env's source is {size >> 20} MB, and at most 50 are sent. Install it on the nodes.")
    return Code(files, list(dict.fromkeys(map(str, folders))), own_digest(), str(Path.cwd()))


def unpack_code(code: Code, mirror: Path) -> None:
    """Make this process's children find the files."""
    if code.digest != own_digest():
        raise ConfigError("its asyncrl is not the same as the run's. Install one version on all nodes.")
    with contextlib.suppress(OSError):  # this node may have no such folder
        os.chdir(code.working_directory)
    if all(Path(path).is_file() and Path(path).read_bytes() == content for path, content in code.files.items()):
        sys.path += code.folders  # the file system is shared, and the env may read data that lies beside it
        return
    for path, content in code.files.items():
        (copy := mirrored(mirror, Path(path))).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    os.environ[MIRROR_VARIABLE] = str(mirror)
    # Ray puts the driver's folders on the path, where a node may have an older copy.
    sys.path[:] = [entry for entry in sys.path if entry not in code.folders or Path(entry, "asyncrl").is_dir()]
    sys.path += [str(mirrored(mirror, Path(folder))) for folder in code.folders]


def _sources(module: str, folders: list[Path]) -> Iterator[Path]:
    """The files of that module or of its whole top package, if it lies in one of the folders."""
    parts = module.split(".")
    if not all(part.isidentifier() and len(part) < 100 for part in parts) or parts[0] == "asyncrl":
        return
    for folder in folders:
        if (folder / parts[0] / "__init__.py").is_file():
            yield from (folder / parts[0]).rglob("*.py")
        elif (path := folder.joinpath(*parts).with_suffix(".py")).is_file():
            yield path


def _imports(source: bytes) -> Iterator[tuple[str, int]]:
    """What may be modules, each with its count of leading dots."""
    with contextlib.suppress(SyntaxError, ValueError):  # the worker reports it, with its line
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from ((alias.name, 0) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                for name in ("", *(alias.name for alias in node.names)):
                    yield f"{node.module or ''}.{name}".strip("."), node.level
