"""What a child does for itself. `posix.inside` says what each name is for."""

import contextlib
import faulthandler
import io
import os
import pickle
import select
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import psutil

from asyncrl.process.windows import jobs, kernel

if TYPE_CHECKING:
    import asyncio

assert sys.platform == "win32"

JOB_VARIABLE, DUMPS_VARIABLE = "ASYNCRL_JOB", "ASYNCRL_DUMPS"
#: No signal can ask for a dump, so faulthandler makes one whenever the helper thread has not run for this long.
HELD_S = 1.0
_HIGHEST_PRIORITY = 2
# Not the loop's own executor, whose threads the envs may have taken.
_WAITER = ThreadPoolExecutor(1, "asyncrl-channel")
#: This process, and perhaps the host of its console.
_FIRST_MEMBERS: set[psutil.Process] = set()


def settle() -> list[socket.socket]:
    for stream in (sys.stdout, sys.stderr):  # in the code page that a pipe gets, a print could raise
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # They come once this process is in its job. After them, stdin is empty.
    sockets = [socket.fromshare(share) for share in pickle.loads(sys.stdin.buffer.read())]
    for end in sockets:
        end.set_inheritable(False)
    _FIRST_MEMBERS.update(_members())
    return sockets


def stack_requests(line: socket.socket) -> Iterator[None]:
    """faulthandler cannot write to a socket here, so it writes to the file that `Process.stored_dump` reads."""
    dumps = os.open(os.environ.pop(DUMPS_VARIABLE), os.O_WRONLY | os.O_APPEND | os.O_BINARY | os.O_TEMPORARY)

    def requests() -> Iterator[None]:
        # The timed dump is safe only while the frames stand still, so a busy machine must not be what delays this.
        kernel.set_thread_priority(kernel.current_thread(), _HIGHEST_PRIORITY)
        size = 0
        with contextlib.suppress(OSError):
            while True:
                faulthandler.dump_traceback_later(HELD_S, file=dumps)
                before, size = size, os.fstat(dumps).st_size
                if size and size == before:  # the process has outlived that dump; one that still grows is a crash
                    os.ftruncate(dumps, size := 0)
                if select.select([line], [], [], HELD_S / 2)[0]:
                    if not line.recv(64):
                        return
                    yield

    faulthandler.enable(dumps, c_stack=False)
    return requests()


def descendants() -> set[psutil.Process]:
    return _members() - _FIRST_MEMBERS if _FIRST_MEMBERS else set()


def run_until_readable(loop: asyncio.AbstractEventLoop, channel: socket.socket) -> None:
    # The Proactor loop has no add_reader.
    loop.run_until_complete(loop.run_in_executor(_WAITER, select.select, [channel], [], []))


def keep_freed_memory() -> None:
    """Only glibc needs telling."""


def _members() -> set[psutil.Process]:
    with contextlib.closing(jobs.Job(os.environ[JOB_VARIABLE])) as job:
        return set(job.members())
