"""The user's source files as they were when the run began. Workers import this, so it stays light."""

import contextlib
import linecache
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType

#: The content that this process imports, by absolute path, whatever is on the disk by now.
_pinned: dict[str, bytes] = {}
_module_names: set[str] = set()


@dataclass(frozen=True)
class Snapshot:
    """A process that unpickles one imports these versions from then on, so a replacement runs what the first did."""

    files: dict[str, bytes] = field(default_factory=dict)
    #: The folders of the user's project that the files are imported from.
    folders: tuple[str, ...] = ()
    #: A digest of each file that the env is known to import, and likewise for the user's model and algorithm.
    env_digests: dict[str, str] = field(default_factory=dict)
    model_digests: dict[str, str] = field(default_factory=dict)
    #: Those of the evaluation's env, if it is another.
    eval_digests: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _pinned.update(self.files)
        _module_names.update(
            path.parent.name if path.stem == "__init__" else path.stem for path in map(Path, self.files)
        )
        sys.path += [folder for folder in self.folders if folder not in sys.path]
        if self.files and _FINDER not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)

    def edited(self) -> list[str]:
        """The imported files that are no longer the same on the disk."""
        imported = self.env_digests | self.model_digests | self.eval_digests
        return [path for path in imported if _on_disk(path) != self.files[path]]


def source_of(path: Path) -> bytes | None:
    """What this process would import from `path`, or None if there is no such file."""
    return _pinned[str(path)] if str(path) in _pinned else _on_disk(str(path))


def spec_for(name: str, path: Path) -> ModuleSpec:
    spec = spec_from_file_location(name, path, loader=_Loader(name, str(path)))
    assert spec is not None
    return spec


def _on_disk(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return None


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        source = _pinned.get(self.path)
        if source is None or source == _on_disk(self.path):
            return super().get_code(fullname)  # which can use cached bytecode
        # Tracebacks then quote the lines that ran. An entry with no time is never refreshed from the disk.
        linecache.cache[self.path] = len(source), None, decode_source(source).splitlines(keepends=True), self.path
        return self.source_to_code(source, self.path)


class _Finder:
    """Searches the path as Python does, but also finds pinned files that have been moved or deleted."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if (last := name.rpartition(".")[2]) not in _module_names:
            return None
        for folder in sys.path if path is None else path:
            stem = os.path.realpath(Path(folder, last))
            for file in (Path(stem, "__init__.py"), Path(f"{stem}.py")):
                if str(file) in _pinned:
                    return spec_for(name, file)
            if (other := PathFinder.find_spec(name, [folder])) and other.origin:
                break
        return None


_FINDER = _Finder()
