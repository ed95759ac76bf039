"""Everything that differs between operating systems."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import psutil

#: Makes faulthandler dump a process that holds the GIL. SIGUSR1 and SIGUSR2 belong to users and schedulers.
DUMP_SIGNAL: int = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGPROF

MARK_VARIABLE = "ASYNCRL_MARK"
# Linux stopped enforcing this limit long ago but still hands it to every descendant. As a mark it outlives setsid,
# a double fork, an emptied environment and a rewritten process title.
_RLIMIT_LOCKS = 10
_MARK_BY_LIMIT = hasattr(resource, "prlimit") and resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY
_KILL_TIMEOUT_S = 3.0
_TRACKER_S = 1.5


@dataclass(frozen=True)
class Segment:
    """Shared memory with no name to leak. Children inherit it, so it can be sized after they have started."""

    fd: int

    @classmethod
    def create(cls) -> Segment:
        if hasattr(os, "memfd_create"):  # not limited by a small /dev/shm
            return cls(os.memfd_create("asyncrl"))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def resize(self, size: int) -> None:
        os.ftruncate(self.fd, size)

    def map(self) -> mmap.mmap:
        # mmap duplicates the descriptor. Were that to take the place of a closed stdout, prints would land in it.
        plug_standard_streams()
        return mmap.mmap(self.fd, 0)

    def close(self) -> None:
        os.close(self.fd)


def plug_standard_streams() -> None:
    """Point any closed one of descriptors 0 to 2 at the null device, so that nothing else is given its number."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)


def mark_self() -> None:
    """Make the mark that this process was given one that its descendants cannot lose."""
    if _MARK_BY_LIMIT:
        resource.setrlimit(_RLIMIT_LOCKS, (int(os.environ[MARK_VARIABLE]), resource.RLIM_INFINITY))


def marked(wanted: Callable[[int], bool]) -> list[tuple[int, psutil.Process]]:
    """The live processes whose mark is wanted, each with its mark."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            if _MARK_BY_LIMIT:
                mark = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
            else:
                mark = int(psutil.Process(pid).environ().get(MARK_VARIABLE, 0))
            if wanted(mark) and _holds_resources(process := psutil.Process(pid)):
                found.append((mark, process))
    return found


def has_descendants() -> bool:
    """Whether this child has started a process that is still alive."""
    return len(marked(int(os.environ[MARK_VARIABLE]).__eq__)) > 1


def _holds_resources(process: psutil.Process) -> bool:
    # A process shows as a zombie once its main thread is gone, while its other threads still keep its ports open.
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


def kill_marked(wanted: Callable[[int], bool]) -> None:
    """Kill the marked processes and their descendants, and wait until they are gone."""
    give_up, spare_until = time.monotonic() + _KILL_TIMEOUT_S, time.monotonic() + _TRACKER_S
    while (found := marked(wanted)) and time.monotonic() < give_up:
        victims = [process for _, process in found]
        for _, process in found if not _MARK_BY_LIMIT else ():
            with contextlib.suppress(psutil.Error):
                victims += process.children(recursive=True)
        for process in victims:
            with contextlib.suppress(psutil.Error):
                # multiprocessing's tracker removes the dead ones' shared memory and then ends by itself.
                if time.monotonic() > spare_until or "resource_tracker import main" not in " ".join(process.cmdline()):
                    process.kill()
        time.sleep(0.005)


def keep_freed_memory() -> None:
    """Stop glibc from returning each large freed block to the kernel, only to fault it in again at the next step."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-1, 1 << 29)  # M_TRIM_THRESHOLD
        mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD, at its greatest


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"


def try_lock(file: IO[bytes], *, shared: bool = False) -> bool:
    """Lock `file` until it is closed or its process ends, however that happens."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def free_descriptors() -> tuple[int, int]:
    """How many more files this process may open, and its limit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit - psutil.Process().num_fds(), limit


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))


def memory_limit() -> int:
    """The bytes of memory that this machine, or the container around this process, can hold."""
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(path) as file:  # noqa: PTH123
            limits.append(int(file.read()))
    return min(limits)
