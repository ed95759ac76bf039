"""A Job Object: a set of processes that whatever they start joins, and that none of them can leave."""

import contextlib
import ctypes
import sys
import threading
import time
from ctypes import c_int64, c_size_t
from ctypes.wintypes import DWORD

import psutil

from asyncrl.process.windows import kernel

assert sys.platform == "win32"

_PROCESS_ID_LIST, _EXTENDED_LIMITS = 3, 9
#: Without the second, a crashed process would wait for somebody to close a dialog.
_KILL_ON_JOB_CLOSE, _DIE_ON_UNHANDLED_EXCEPTION = 0x2000, 0x400
_SET_QUOTA, _TERMINATE = 0x100, 0x1
_MORE_DATA = 234
_KILL_TIMEOUT_S = 3.0


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("times", c_int64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("processes", DWORD),
        ("affinity", c_size_t),
        ("classes", DWORD * 2),
    )


class _Limits(ctypes.Structure):
    _fields_ = (("basic", _BasicLimits), ("io", c_int64 * 6), ("memory", c_size_t * 4))


class _Members(ctypes.Structure):
    _fields_ = (("assigned", DWORD), ("listed", DWORD), ("pids", c_size_t * 1024))


class Job:
    """Makes the job of that name, or opens it. Windows kills its members once no process has it open."""

    def __init__(self, name: str) -> None:
        self._handle: int | None = kernel.create_job(None, name)
        self._closing = threading.Lock()  # the number of a closed handle is soon another's

    def adopt(self, pid: int) -> None:
        limits = _Limits(_BasicLimits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION))
        kernel.set_job(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        process = kernel.open_process(_SET_QUOTA | _TERMINATE, False, pid)
        try:
            kernel.assign_process_to_job(self._handle, process)
        finally:
            kernel.close_handle(process)

    def members(self) -> list[psutil.Process]:
        listing, found = _Members(), []
        with self._closing:
            try:
                if self._handle is not None:
                    kernel.query_job(
                        self._handle, _PROCESS_ID_LIST, ctypes.byref(listing), ctypes.sizeof(listing), None
                    )
            except OSError as error:
                if error.winerror != _MORE_DATA:
                    raise
        for pid in listing.pids[: listing.listed]:
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(pid))
        return found

    def kill(self) -> None:
        """Kill the members, and wait until they are gone: until then, they keep their ports and files."""
        members, give_up = self.members(), time.monotonic() + _KILL_TIMEOUT_S
        kernel.terminate_job(self._handle, 1)
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.wait(max(give_up - time.monotonic(), 0))

    def close(self) -> None:
        with self._closing:
            kernel.close_handle(self._handle)
            self._handle = None
