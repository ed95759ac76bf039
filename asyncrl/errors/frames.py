"""Tracebacks and stack dumps, cut down to the frames that a user can act on."""

import os
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from traceback import FrameSummary, StackSummary, TracebackException, walk_stack, walk_tb
from types import FrameType
from typing import Any

_PACKAGE = os.path.normcase(Path(__file__).parents[1] / "_")[:-1]
_GLUE = re.compile(
    r"^<(frozen|string)|[/\\]importlib[/\\]|[/\\]asyncio[/\\](base_events|events|runners)\.py"
    r"|[/\\]gymnasium[/\\](core|wrappers[/\\]common|envs[/\\]registration|utils[/\\]passive_env_checker)\.py"
    r"|[/\\]torch[/\\]nn[/\\]modules[/\\](module|container)\.py"
)
#: What these raise is about the env that they were given or asked for.
_REFUSING_GLUE = re.compile(r"[/\\]gymnasium[/\\]|^<frozen importlib")
_LIBRARIES = tuple(os.path.normcase(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
#: faulthandler escapes all but printable ASCII, and leaves a backslash as it is.
_ESCAPE = re.compile(r"\\x[01a-f][0-9a-f]|\\u[0-9a-f]{4}|\\U000[0-9a-f]{5}")
_MOST_CHARACTERS = 8000
_DESCRIBED: dict[object, tuple[str, str, str]] = {}
_MOST_DESCRIBED = 64
_STACK_HEADING = "Stack (most recent call last):\n"


def describe_exception(error: BaseException) -> tuple[str, str, str]:
    """Return the exception's own text, the user's `file:line`, and the traceback without our frames."""
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup) or hasattr(error, "__notes__"):
        return _describe_exception(error)
    # A flaky env may raise the same thing a hundred times a second, and formatting it is slow.
    places = tuple((frame.f_code, line) for frame, line in walk_tb(error.__traceback__))
    try:
        key = type(error), str(error), places
    except Exception:  # its own __str__ is broken
        return _describe_exception(error)
    if key not in _DESCRIBED:
        if len(_DESCRIBED) >= _MOST_DESCRIBED:
            _DESCRIBED.clear()
        _DESCRIBED[key] = _describe_exception(error)
    return _DESCRIBED[key]


def _describe_exception(error: BaseException) -> tuple[str, str, str]:
    top = TracebackException.from_exception(error)
    chain = list(_chain(top))
    # With no frame of anyone else's, the bug is ours and our frames are the evidence.
    if any(_foreign(link.stack) for link in chain):
        for link in chain:
            link.stack = _foreign(link.stack)
    elif top.stack and _REFUSING_GLUE.search(top.stack[-1].filename):
        for link in chain:
            link.stack = StackSummary()
    where = next((place for link in chain if (place := _where(link.stack))), "")
    if isinstance(error, SyntaxError) and (error.filename or "").endswith(".py"):
        where = f"{error.filename}:{error.lineno}"
    return _shorten("".join(top.format_exception_only()).strip()), where, _shorten("".join(top.format()))


def describe_dump(dump: str) -> tuple[str, str]:
    """Return the user's `file:line` and a readable stack from what faulthandler wrote. Reads source files."""
    threads = [
        [FrameSummary(_unescape(file), int(line), name) for file, line, name in reversed(_DUMPED_FRAME.findall(block))]
        for block in dump.split("\n\n")
    ]
    threads = [frames for frames in threads if frames]
    if not threads:
        return "", ""
    *others, main = threads  # faulthandler lists the newest thread first
    text = _STACK_HEADING + "".join((_foreign(main) or StackSummary.from_list(main[-2:])).format())
    for frames in others:
        if any(is_users_file(frame.filename) for frame in _foreign(frames)):
            text += "Another thread:\n" + "".join(_foreign(frames).format())
    return _where(_foreign(main)), _shorten(text)


def is_users_file(path: str) -> bool:
    return (
        not os.path.normcase(path).startswith((*_LIBRARIES, _PACKAGE, "<frozen", "<string"))
        and Path(path).suffix != ".pyx"
    )


def dump_threads() -> str:
    """Every thread's stack, in faulthandler's format and order."""
    return "\n".join(_dump(walk_stack(frame)) for frame in sys._current_frames().values())


def dump_coroutine(coroutine: Any) -> str:
    """What a suspended coroutine awaits, to follow `dump_threads`: no thread's stack shows it."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return "\n" + _dump(reversed(frames))


def _dump(frames: Iterable[tuple[FrameType, int]]) -> str:
    return "".join(f'  File "{at.f_code.co_filename}", line {line} in {at.f_code.co_name}\n' for at, line in frames)


def _unescape(file: str) -> str:
    """Where a backslash also separates folders, only the file system can tell which reading is meant."""
    if os.path.exists(file):  # noqa: PTH110
        return file
    return _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), file)


def _chain(link: TracebackException) -> Iterable[TracebackException]:
    yield link
    for inner in (link.__cause__, link.__context__, *(link.exceptions or ())):
        if inner is not None:
            yield from _chain(inner)


def _foreign(frames: Iterable[FrameSummary]) -> StackSummary:
    return StackSummary.from_list(
        [frame for frame in frames if not _is_under(frame, _PACKAGE) and not _GLUE.search(frame.filename)]
    )


def _is_under(frame: FrameSummary, *folders: str) -> bool:
    return os.path.normcase(frame.filename).startswith(folders)


def _where(frames: Sequence[FrameSummary]) -> str:
    candidates = [frame for frame in frames if is_users_file(frame.filename)] or frames
    return f"{candidates[-1].filename}:{candidates[-1].lineno}" if candidates else ""


def _shorten(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def format_stack(entry: Mapping[str, object]) -> str:
    """One process of `Run.stacks()`, for people."""
    who = f"{entry['who']} (pid {entry['pid']})" if entry["pid"] else entry["who"]
    heading = f"{who}: {entry['state']}" + (f", in {entry['phase']}" if entry["phase"] else "")
    return f"{heading}\n{textwrap.indent(str(entry['stack']).rstrip(), '  ')}\n"
