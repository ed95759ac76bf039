"""Telling whether a Python value that no file can hold, such as a lambda, is the one that an earlier process had."""

import hashlib
import pickle
import sys
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any


def fingerprint(value: Any) -> str | None:
    """Equal in two processes for the same code and data, wherever its file lies. None if that cannot be told."""
    digest = hashlib.sha256()
    try:
        _Describer(SimpleNamespace(write=digest.update)).dump(value)
    except Exception:  # the user's objects may refuse to be pickled in any way
        return None
    return digest.hexdigest()[:8]


def importable_name(value: Any) -> str | None:
    """The `module:name` under which another process finds this class or function, if there is one."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if module and module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    return None


class _Describer(pickle.Pickler):
    """Pickles code by what it does. A plain pickle would hold file names, line numbers and ids that vary."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # equal values then give equal bytes, also if they are not the same object
        self._seen: set[object] = set()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if not isinstance(value, type | FunctionType):
            return None
        if importable_name(value) or value in self._seen:
            return value.__qualname__
        self._seen.add(value)
        if isinstance(value, type):
            plain = (FunctionType, int, float, str, tuple)
            members = {name: member for name, member in vars(value).items() if name != "__firstlineno__"}
            return value.__bases__, {name: member for name, member in members.items() if isinstance(member, plain)}
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
