"""Shared memory, locks, limits and signals. `posix.host` says what each name is for."""

import ctypes
import mmap
import msvcrt
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Coroutine
from typing import IO, Any

from asyncrl.process.windows import kernel

assert sys.platform == "win32"

_FAIL_IMMEDIATELY, _EXCLUSIVE = 0x1, 0x2
_LOCK_VIOLATION = 33
_OVERLAPPED_BYTES = 32
_MOST_HANDLES = 1 << 24


class Segment:
    """It is found by name, and both the name and the memory end with the last process that has it mapped."""

    def __init__(self, name: str, size: int = 0) -> None:
        self._name, self._size = name, size
        self._kept: mmap.mmap | None = None

    def __reduce__(self) -> tuple[type[Segment], tuple[str, int]]:
        return Segment, (self._name, self._size)

    @classmethod
    def create(cls) -> Segment:
        return cls(f"asyncrl-memory-{secrets.token_hex(16)}")

    def resize(self, size: int) -> None:
        self._size = size
        self._kept = self.map()

    def map(self) -> mmap.mmap:
        return mmap.mmap(-1, self._size, self._name)

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()


def try_lock(file: IO[bytes], *, shared: bool = False) -> bool:
    flags = _FAIL_IMMEDIATELY if shared else _FAIL_IMMEDIATELY | _EXCLUSIVE
    # The lock also bars reading, so it covers a byte far past the end, which a backup will never ask for.
    where = ctypes.create_string_buffer(_OVERLAPPED_BYTES)
    ctypes.c_uint32.from_buffer(where, 2 * ctypes.sizeof(ctypes.c_void_p)).value = 1 << 30
    try:
        kernel.lock_file(msvcrt.get_osfhandle(file.fileno()), flags, 0, 1, 0, where)
    except OSError as error:
        if error.winerror != _LOCK_VIOLATION:
            raise
        return False
    return True


def free_descriptors() -> tuple[int, int]:
    return _MOST_HANDLES, _MOST_HANDLES


def quote(word: str) -> str:
    return subprocess.list2cmdline([word])


def stop_signals() -> list[signal.Signals]:
    return [signal.SIGINT, signal.SIGBREAK]


def run_main(main: Callable[[], Coroutine[Any, Any, int]]) -> int:
    import asyncio

    with asyncio.Runner() as runner:
        # A signal that finds the loop's wake-up socket busy is still handled, and Python would print a traceback.
        signal.set_wakeup_fd(signal.set_wakeup_fd(-1), warn_on_full_buffer=False)
        return runner.run(main())
