"""Starting children and ending them. Everything here may block, except where it says otherwise."""

import contextlib
import itertools
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from subprocess import DEVNULL, PIPE, STDOUT
from typing import IO, Any

import psutil

from asyncrl.process.interpreter import Interpreter
from asyncrl.process.posix import inside, machine, marks

assert sys.platform != "win32"


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """The supervisor's end of a connection, and the child's."""
    return socket.socketpair()


class Process:
    """One child with all that it starts. Only `kill` and `stored_dump` block."""

    #: How long after `force_dump` the dump may take.
    FORCED_DUMP_S = 0.25

    def __init__(self, popen: subprocess.Popen[bytes], mark: int) -> None:
        assert popen.stdout is not None
        self._popen, self.pid, self.poll, self.mark = popen, popen.pid, popen.poll, mark
        self.output: IO[bytes] | socket.socket = popen.stdout

    def is_stopped(self) -> bool:
        try:
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        except psutil.Error:
            return False

    def force_dump(self) -> None:
        """Get the stacks of a child that cannot answer a request, because it is stopped or holds the GIL."""
        stopped = self.is_stopped()
        self._popen.send_signal(inside.DUMP_SIGNAL)
        if stopped:  # the signal is waiting when it wakes, before it can move far
            self._popen.send_signal(signal.SIGCONT)

    def stored_dump(self) -> bytes:
        """The dump of a crash or of `force_dump`, where that cannot be sent. Here it always is."""
        return b""

    @staticmethod
    def describe_exit(code: int) -> tuple[str, str]:
        """The action and the advice of a report."""
        if code >= 0:
            return f"exited with code {code}", ""
        advice = "If nobody killed it, the system probably ran out of memory." if code == -signal.SIGKILL else ""
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}", advice
        return f"was killed by signal {-code}", advice

    def kill(self) -> None:
        reused = self._popen.returncode is not None and psutil.pid_exists(self.pid)
        marks.kill_marked(self.mark.__eq__, {} if reused else {self.pid: self.mark})
        if self._popen.returncode is None:  # it may have been too young to have its mark
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the kernel: nothing more can be done
            self._popen.wait(2)


class Launcher:
    """Starts the children of one run, so that neither they nor their descendants outlive this process."""

    def __init__(self, python: Interpreter) -> None:
        self._python = python
        self._run = 1 << 37 | secrets.randbits(37)
        self._serials = itertools.count(1)
        self._janitor: subprocess.Popen[bytes] | None = None
        self._starting_janitor = threading.Lock()

    def start(self, arguments: list[str], sockets: list[socket.socket], segments: list[machine.Segment]) -> Process:
        """The child gets `sockets` from `settle`, and can map `segments` when it is sent them."""
        environment = self._python.environment
        with self._starting_janitor:
            if self._janitor is None:
                janitor = self._python.calling("asyncrl.process.posix.janitor", os.getpid(), self._run)
                self._janitor = _popen(janitor, env=environment, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)
        mark = self._run << marks.CHILD_BITS | next(self._serials)
        fds = [end.fileno() for end in sockets], [segment.fd for segment in segments]
        listing = ";".join(" ".join(map(str, group)) for group in fds)
        environment = {**environment, marks.VARIABLE: str(mark), inside.FDS_VARIABLE: listing}
        return Process(_popen(arguments, env=environment, stdin=DEVNULL, stdout=PIPE, pass_fds=fds[0] + fds[1]), mark)

    def memory(self, processes: Iterable[Process]) -> dict[Process, int]:
        """The resident bytes of each, with those of its descendants."""
        sizes: Counter[int] = Counter()
        for mark, process in marks.marked(lambda mark: mark >> marks.CHILD_BITS == self._run):
            with contextlib.suppress(psutil.Error):
                sizes[mark] += process.memory_info().rss
        return {process: sizes[process.mark] for process in processes}

    def close(self) -> None:
        """Call it once every child has been killed."""
        if self._janitor is not None:
            self._janitor.kill()
            self._janitor.communicate()


def _popen(arguments: list[str], stderr: int = STDOUT, **options: Any) -> subprocess.Popen[bytes]:
    # Its own session keeps the terminal's Ctrl-C from it.
    return subprocess.Popen([sys.executable, *arguments], start_new_session=True, stderr=stderr, **options)
