"""Shared memory, locks, limits and signals."""

import contextlib
import fcntl
import mmap
import os
import resource
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import IO, Any

import psutil

assert sys.platform != "win32"

#: Older versions of macOS refuse a higher limit, whatever hard limit they report.
_MOST_DESCRIPTORS = 10240


@dataclass(frozen=True)
class Segment:
    """Shared memory with no name to leak. Size it once, and then send it to children that may already be running."""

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
        _plug_standard_streams()
        return mmap.mmap(self.fd, 0)

    def close(self) -> None:
        os.close(self.fd)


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


def quote(word: str) -> str:
    """The word as one would type it in a shell."""
    return shlex.quote(word)


def stop_signals() -> list[signal.Signals]:
    """The signals that ask this process to end."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # under nohup, stay
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def run_main(main: Callable[[], Coroutine[Any, Any, int]]) -> int:
    """Make this process fit to supervise, and run `main` on the fastest loop."""
    import uvloop

    _plug_standard_streams()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))
    return uvloop.run(main())


def _plug_standard_streams() -> None:
    """Point any closed one of descriptors 0 to 2 at the null device, so that nothing else is given its number."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
