"""What a child does for itself."""

import atexit
import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import psutil

from asyncrl.process.posix import marks

if TYPE_CHECKING:
    import asyncio

assert sys.platform != "win32"

FDS_VARIABLE = "ASYNCRL_FDS"
#: Makes faulthandler dump a process that holds the GIL. SIGUSR1 and SIGUSR2 belong to users and schedulers.
DUMP_SIGNAL: int = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGPROF
#: The resources used by this process's ended children, when it was last found to have no descendant.
_childless_at: object = None


def settle() -> list[socket.socket]:
    """The first thing that a child does. Returns the sockets that it was started with."""
    marks.mark_self()
    atexit.register(marks.kill_descendants, marks.own(), os.getpid())  # first, so it runs after the user's
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sockets, segments = (list(map(int, fds.split())) for fds in os.environ.pop(FDS_VARIABLE).split(";"))
    for fd in (*sockets, *segments):
        os.set_inheritable(fd, False)
    return [socket.socket(fileno=fd) for fd in sockets]


def stack_requests(line: socket.socket) -> Iterator[None]:
    """Have stacks dumped on a crash and on `Process.force_dump`. Call it on the main thread.

    The result is for a helper thread. It yields at each request on `line`, until the supervisor is gone.
    """

    def requests() -> Iterator[None]:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [DUMP_SIGNAL])
        with contextlib.suppress(OSError):
            while line.recv(64):
                yield
        marks.kill_descendants(*me)

    me = marks.own(), os.getpid()
    faulthandler.enable(line.fileno(), c_stack=False)
    faulthandler.register(DUMP_SIGNAL, line.fileno())
    # Only the helper thread takes the signal: in any other it would cut short a system call of the env's.
    signal.pthread_sigmask(signal.SIG_BLOCK, [DUMP_SIGNAL])
    return requests()


def descendants() -> set[psutil.Process]:
    """The live processes that this child has started, and that those have."""
    global _childless_at
    if marks.VARIABLE not in os.environ:  # this is no child, so nothing here is ours to end
        return set()
    # Searching all processes is slow. There can be no new one unless a child has been started since the last search.
    reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
    if reaped == _childless_at and not _has_children():
        return set()
    found = marks.descendants(marks.own())
    _childless_at = None if found else reaped
    return found


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def run_until_readable(loop: asyncio.AbstractEventLoop, channel: socket.socket) -> None:
    import asyncio

    readable = asyncio.Event()
    loop.add_reader(channel, readable.set)
    try:
        loop.run_until_complete(readable.wait())
    finally:
        loop.remove_reader(channel)


def keep_freed_memory() -> None:
    """Stop glibc from returning each large freed block to the kernel, only to fault it in again at the next step."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-1, 1 << 29)  # M_TRIM_THRESHOLD
        mallopt(-3, 1 << 25)  # M_MMAP_THRESHOLD, at its greatest
