"""Telling which processes a child has started. Each child has a mark, which its descendants inherit."""

import contextlib
import os
import resource
import sys
import time
from collections.abc import Callable

import psutil

assert sys.platform != "win32"

VARIABLE = "ASYNCRL_MARK"
#: A mark is the run's number, followed by this many bits that count its children.
CHILD_BITS = 24
# Linux stopped enforcing this limit long ago but still hands it to every descendant. As a mark it outlives setsid,
# a double fork, an emptied environment and a rewritten process title.
_RLIMIT_LOCKS = 10
_KILL_TIMEOUT_S = 3.0
_TRACKER_S = 1.5


def _limit_can_be_a_mark() -> bool:
    """Every process of a run comes to the same answer. gVisor, for one, reports the limit but lets nobody set it."""
    if not hasattr(resource, "prlimit"):
        return False
    try:
        limits = resource.prlimit(os.getpid(), _RLIMIT_LOCKS)
        resource.setrlimit(_RLIMIT_LOCKS, limits)
    except OSError, ValueError:  # Python turns EPERM into a ValueError
        return False
    return bool(limits[1] == resource.RLIM_INFINITY)


BY_LIMIT = _limit_can_be_a_mark()


def own() -> int:
    return int(os.environ[VARIABLE])


def mark_self() -> None:
    """Make the mark that this process was given one that its descendants cannot lose."""
    if BY_LIMIT:
        resource.setrlimit(_RLIMIT_LOCKS, (own(), resource.RLIM_INFINITY))


def marked(wanted: Callable[[int], bool], known: dict[int, int] | None = None) -> list[tuple[int, psutil.Process]]:
    """The other live processes whose mark is wanted, each with its mark.

    `known` holds the marks of processes that may have died, by pid. Those that are found are added to it.
    """
    found = []
    for pid, mark in (_by_limit(wanted) if BY_LIMIT else _by_ancestry(wanted, {} if known is None else known)).items():
        with contextlib.suppress(psutil.Error):
            if pid != os.getpid() and _holds_resources(process := psutil.Process(pid)):
                found.append((mark, process))
    return found


def kill_marked(wanted: Callable[[int], bool], known: dict[int, int] | None = None) -> None:
    """Kill the marked processes, and wait until they are gone."""
    give_up, spare_until = time.monotonic() + _KILL_TIMEOUT_S, time.monotonic() + _TRACKER_S
    known = dict(known or {})
    while (found := marked(wanted, known)) and time.monotonic() < give_up:
        for _, process in found:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > spare_until or not _is_tracker(process):
                    process.kill()
        time.sleep(0.005)


def descendants(mark: int) -> set[psutil.Process]:
    """What the child with this mark has started, apart from multiprocessing's tracker."""
    found = set()
    for _, process in marked(mark.__eq__):
        with contextlib.suppress(psutil.Error):
            if not _is_tracker(process):
                found.add(process)
    return found


def kill_descendants(mark: int, pid: int) -> None:
    """Called by a child as it exits. Without the inherited limit, some descendants are known only by their parent."""
    if not BY_LIMIT and os.getpid() == pid:  # and not a fork of it
        for process in descendants(mark):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _is_tracker(process: psutil.Process) -> bool:
    """multiprocessing's tracker removes the dead ones' shared memory and then ends by itself."""
    return "resource_tracker import main" in " ".join(process.cmdline())


def _by_limit(wanted: Callable[[int], bool]) -> dict[int, int]:
    marks = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if wanted(mark := resource.prlimit(pid, _RLIMIT_LOCKS)[0]):  # type: ignore[attr-defined,unused-ignore]
                marks[pid] = mark
    return marks


def _by_ancestry(wanted: Callable[[int], bool], marks: dict[int, int]) -> dict[int, int]:
    """A process has the mark in its environment, or else that of its parent or of the leader of its session."""
    ancestors = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(pid)
            ancestors[pid] = (process.ppid(), os.getsid(pid))
            if wanted(mark := int(process.environ().get(VARIABLE, 0))):
                marks[pid] = mark
    while heirs := {
        pid: marks[ancestor] for pid in ancestors.keys() - marks for ancestor in ancestors[pid] if ancestor in marks
    }:
        marks.update(heirs)
    return marks


def _holds_resources(process: psutil.Process) -> bool:
    # A process shows as a zombie once its main thread is gone, while its other threads still keep its ports open.
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
