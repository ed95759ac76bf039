"""How a run was started: the command, the versions of the libraries, and the commit of the user's code."""

import contextlib
import functools
import hashlib
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from asyncrl.config.secrets import MASK, masked
from asyncrl.context import Context
from asyncrl.process.system import quote

_LIBRARIES = ("asyncrl", "torch", "gymnasium", "numpy", "ale-py", "mujoco", "pettingzoo", "ray")
_GIT_TIMEOUT_S = 5


def describe(context: Context) -> dict[str, Any]:
    """Blocks."""
    program, *arguments = sys.argv or [""]
    is_ours = Path(program).stem == "asyncrl" or Path(program).parts[-2:] == ("asyncrl", "__main__.py")
    words = ["asyncrl"] if is_ours else ["python", program]
    words += map(context.events.redact, without_secrets(arguments))
    code = context.recipe.code
    return {
        "command": " ".join(map(quote, words)),
        "versions": _versions(),
        "git": _git_state([*code.env_digests, *code.model_digests], context.cwd),
        "code": _digest([*code.env_digests.values(), *code.model_digests.values(), context.objects or ""]),
    }


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """Masks by name, since a command also holds secrets that are not in this run's settings."""
    words = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        name, equals, value = word.partition("=")
        if before.startswith("-") and "=" not in before and _names_secret(before):
            words.append(MASK)
        elif equals and any(map(_names_secret, re.findall(r"([\w-]+)[\"']?\s*:", value))):
            words.append(f"{name}={MASK}")  # a mapping, with a secret somewhere in it
        elif equals and re.fullmatch(r"[\w.-]+", name):
            words.append(f"{name}={masked(('kwargs', name), value)}")
        else:
            words.append(masked(("kwargs",), word))
    return words


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(" ".join(sorted(parts)).encode()).hexdigest()[:12]


def _names_secret(name: str) -> bool:
    return bool(masked(("kwargs", name), "value") == MASK)


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _git_state(sources: list[str], cwd: str) -> dict[str, Any] | None:
    """Of the first repository that holds one of the user's source files, or else the working directory."""
    for folder in dict.fromkeys([*(str(Path(source).parent) for source in sources), cwd]):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            root, commit = _git(folder, "rev-parse", "--show-toplevel", "HEAD").splitlines()
            inside = [source for source in sources if Path(source).is_relative_to(root)]
            edited = _git(root, "status", "--porcelain", "--untracked-files=no")
            never_added = inside and _git(root, "ls-files", "--others", "--", *inside)
            return {"commit": commit, "dirty": bool(edited or never_added), "root": root}
    return None


def _git(folder: str, *arguments: str) -> str:
    return subprocess.check_output(
        ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", folder, *arguments],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        timeout=_GIT_TIMEOUT_S,
        encoding="utf-8",
        errors="replace",
    )
