"""Starting children and ending them. `posix.launch` says what each name is for."""

import contextlib
import os
import pickle
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from typing import IO

import psutil

from asyncrl.process.interpreter import Interpreter
from asyncrl.process.windows import inside, jobs, machine

assert sys.platform == "win32"

_DUMP_HEADING = re.compile(rb"(?=Timeout \(|Windows fatal exception|Fatal Python error)")
_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000017: "a lack of memory",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}


class _Socket(socket.socket):
    def shutdown(self, how: int, /) -> None:
        # A killed child resets the connection. The Proactor loop would log this error and leave the socket open.
        with contextlib.suppress(OSError):
            super().shutdown(how)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair()
    for end in (near, far):  # they are TCP, which would hold back a small message
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return _Socket(near.family, near.type, near.proto, near.detach()), far


class Process:
    FORCED_DUMP_S = inside.HELD_S

    def __init__(self, popen: subprocess.Popen[bytes], job: jobs.Job, dumps: IO[bytes]) -> None:
        self._popen, self.pid, self.poll, self.job, self._dumps = popen, popen.pid, popen.poll, job, dumps
        # Only a pipe will do as a child's stdout, and only a socket can be read by both of asyncio's loops.
        self.output, inlet = socket_pair()
        self._pump = threading.Thread(target=_pump, args=(popen.stdout, inlet), name="asyncrl-output", daemon=True)
        self._pump.start()

    def is_stopped(self) -> bool:
        """A suspended child counts as one that hangs."""
        return False

    def force_dump(self) -> None:
        """The child's own timer makes it."""

    def stored_dump(self) -> bytes:
        try:
            self._dumps.seek(0)
            last = _DUMP_HEADING.split(self._dumps.read())[-1]
        except ValueError:  # the child has been killed meanwhile
            return b""
        # A timed dump does not say where a process was when it ended.
        return b"" if last.startswith(b"Timeout") and self.poll() is not None else last

    @staticmethod
    def describe_exit(code: int) -> tuple[str, str]:
        if code >> 28 == 0xC:
            return f"was ended by {_CRASHES.get(code, 'a Windows exception')} (0x{code:08X})", ""
        return f"exited with code {code}", ""

    def kill(self) -> None:
        with self._dumps, contextlib.closing(self.job):
            self.job.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the kernel: nothing more can be done
            self._popen.wait(2)
        self._pump.join(0.5)


class Launcher:
    """Only this process keeps a child's job open, so Windows kills the job however this process ends."""

    def __init__(self, python: Interpreter) -> None:
        self._python = python

    def start(self, arguments: list[str], sockets: list[socket.socket], segments: list[machine.Segment]) -> Process:
        name = f"asyncrl-job-{secrets.token_hex(16)}"
        with contextlib.ExitStack() as on_error:
            job = on_error.enter_context(contextlib.closing(jobs.Job(name)))
            # Windows deletes it with its last handle, also after a hard kill.
            dumps = on_error.enter_context(tempfile.NamedTemporaryFile(buffering=0, prefix="asyncrl-"))
            environment = {**self._python.environment, inside.JOB_VARIABLE: name, inside.DUMPS_VARIABLE: dumps.name}
            # A venv's python.exe only launches the interpreter, which would have another pid and escape the job.
            if (program := getattr(sys, "_base_executable", sys.executable)) != sys.executable:
                environment["__PYVENV_LAUNCHER__"] = sys.executable
            popen = subprocess.Popen(
                [program, *arguments],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                creationflags=subprocess.CREATE_NO_WINDOW,  # a hidden console of its own keeps Ctrl-C from it
            )
            on_error.enter_context(popen)
            on_error.callback(popen.kill)
            job.adopt(popen.pid)
            assert popen.stdin is not None
            with popen.stdin:  # an inherited socket does not work under every network provider
                popen.stdin.write(pickle.dumps([end.share(popen.pid) for end in sockets]))
            process = Process(popen, job, dumps)
            on_error.pop_all()
        return process

    def memory(self, processes: Iterable[Process]) -> dict[Process, int]:
        sizes = dict.fromkeys(processes, 0)
        for process in sizes:
            for member in process.job.members():
                with contextlib.suppress(psutil.Error):
                    sizes[process] += member.memory_info().rss
        return sizes

    def close(self) -> None:
        """There is no janitor to end."""


def _pump(pipe: IO[bytes], inlet: socket.socket) -> None:
    with pipe, inlet, contextlib.suppress(OSError):
        while data := os.read(pipe.fileno(), 1 << 16):
            inlet.sendall(data)
