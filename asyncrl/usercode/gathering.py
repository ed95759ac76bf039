"""Finding the user's source files by following their imports, without running any of them."""

import ast
import hashlib
import os
import pickletools
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from asyncrl.usercode.snapshot import Snapshot

_LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
#: `module:name`, as given to `gymnasium.register`.
_ENTRY_POINT = re.compile(r"[\w.]+:[\w.]+")


def take_snapshot(env: bytes, model: bytes, earlier_folders: Sequence[str], eval_env: bytes | None = None) -> Snapshot:
    """The files that the pickles name, what those import from the user's project, and the rest of their packages.

    Nothing else is read: a project's folder may also hold data, runs and keys. `earlier_folders` are those that
    an earlier invocation of the run imported from.
    """
    env_words, model_words = _words(env), _words(model)
    eval_words = _words(eval_env) if eval_env else []
    script = getattr(sys.modules["__main__"], "__file__", None)
    named = _named_files(env_words + model_words + eval_words)
    project = [*(path.parent for path in named), *([Path(script).parent] if script else []), Path.cwd()]
    search = _Search([folder.resolve() for folder in (*project, *map(Path, earlier_folders))])
    env_digests, model_digests = search.follow(_certain(env_words)), search.follow(_certain(model_words))
    eval_digests = search.follow(_certain(eval_words))
    # Any other word may be a module that a function imports when it is called.
    search.follow(env_words + model_words + eval_words)
    for package in search.packages:
        for path in package.rglob("*.py"):
            search.read(path)
    used = [folder for folder in search.project if folder in search.used or folder in (path.parent for path in named)]
    return Snapshot(search.files, tuple(dict.fromkeys(map(str, used))), env_digests, model_digests, eval_digests)


class _Search:
    def __init__(self, project: list[Path]) -> None:
        self.project = project
        self.files: dict[str, bytes] = {}
        self.packages: set[Path] = set()
        self.used: set[Path] = set()
        self._outline = cache(_outline)
        self._names_in = cache(_names_in)
        # A package that is installed as editable is the user's too, if the settings name it themselves.
        self._editable = [folder for entry in sys.path if not _is_library(folder := Path(entry).resolve())]

    def follow(self, words: list[str]) -> dict[str, str]:
        """A digest of each file that the words lead to. Comments and layout do not change it."""
        pending = _named_files(words)
        for word in words:
            pending += self._find(word.partition(":")[0], [*self.project, *self._editable])
        digests: dict[str, str] = {}
        while pending:
            if str(path := pending.pop()) in digests or (source := self.read(path)) is None:
                continue
            digests[str(path)], imports = self._outline(source)
            for module, level in sorted(imports):
                if level:
                    pending += self._find(module or "__init__", list(path.parents)[level - 1 : level])
                else:
                    own = [top.parent for top in self.packages if top.name == module.partition(".")[0]]
                    pending += self._find(module, [*self.project, *own])
        return digests

    def read(self, path: Path) -> bytes | None:
        if str(path) not in self.files:
            try:
                self.files[str(path)] = path.read_bytes()
            except OSError:  # the process that imports it reports that
                return None
        return self.files[str(path)]

    def _find(self, module: str, folders: Iterable[Path]) -> list[Path]:
        """The files that importing the module runs, if it lies in one of the folders."""
        parts = module.split(".")
        if not all(part.isidentifier() and len(part) < 100 for part in parts) or parts[0] in ("asyncrl", "__main__"):
            return []
        for folder in folders:
            if parts[0] not in self._names_in(folder):
                continue
            stems = [folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
            candidates = [*(stem / "__init__.py" for stem in stems), stems[-1].with_suffix(".py")]
            if found := [path for path in candidates if os.path.isfile(path)]:  # noqa: PTH113
                self.used.add(folder)
                if found[0] == candidates[0]:
                    self.packages.add(stems[0])
                return [path.resolve() for path in found]
        return []


def _words(pickled: bytes) -> list[str]:
    """A pickle names the modules that it needs, and so does a `module:name` inside it."""
    return list(dict.fromkeys(word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str)))


def _certain(words: list[str]) -> list[str]:
    """Those that are sure to name code. With `split: train` among the arguments, `train.py` is no part of the env."""
    return [word for word in words if ":" in word or word in sys.modules]


def _named_files(words: list[str]) -> list[Path]:
    return [Path(source).resolve() for word in words if (source := word.rpartition(":")[0]).endswith(".py")]


def _is_library(folder: Path) -> bool:
    return any(map(folder.is_relative_to, _LIBRARIES)) or any(folder.glob("*.dist-info"))


def _names_in(folder: Path) -> set[str]:
    try:
        return {path.name.removesuffix(".py") for path in folder.iterdir()}
    except OSError:
        return set()


def _outline(source: bytes) -> tuple[str, set[tuple[str, int]]]:
    """The digest of a file's code, and its imports."""
    try:
        tree = ast.parse(source)
        code = ast.unparse(tree).encode(errors="replace")
    except SyntaxError, ValueError, RecursionError:  # if it cannot be imported either, the worker reports that
        tree, code = ast.parse(""), source
    return hashlib.sha256(code).hexdigest()[:16], set(_imports(tree))


def _imports(tree: ast.AST) -> Iterator[tuple[str, int]]:
    """What may be modules, each with its count of leading dots."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in ("", *(alias.name for alias in node.names)):
                yield f"{node.module or ''}.{name}".strip("."), node.level
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _ENTRY_POINT.fullmatch(node.value):
            yield node.value.partition(":")[0], 0
