"""The calls into kernel32 that the standard library lacks."""

import ctypes
import sys
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT
from typing import Any

assert sys.platform == "win32"

# Not ctypes.windll, whose prototypes are shared with every other library in the process.
_KERNEL32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result: Any, *parameters: Any) -> Callable[..., int]:
    """It raises OSError where Windows returns zero."""
    function = ctypes.WINFUNCTYPE(result, *parameters, use_last_error=True)((name, _KERNEL32))

    def call(*arguments: Any) -> int:
        if not (value := function(*arguments)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(value)

    return call


assign_process_to_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
close_handle = _function("CloseHandle", BOOL, HANDLE)
create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
current_thread = _function("GetCurrentThread", HANDLE)
lock_file = _function("LockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
open_process = _function("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
query_job = _function("QueryInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD, LPVOID)
set_job = _function("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
set_thread_priority = _function("SetThreadPriority", BOOL, HANDLE, ctypes.c_int)
terminate_job = _function("TerminateJobObject", BOOL, HANDLE, UINT)
