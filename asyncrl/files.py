"""File writes that leave the old content or the new, never a mixture."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"


def patiently[T](action: Callable[[], T]) -> T:
    """Try for half a second. Some file systems refuse to rename or remove a file while anyone is reading it."""
    for _ in range(25):
        with suppress(PermissionError):
            return action()
        time.sleep(0.02)
    return action()


@contextmanager
def replacing(path: Path, *, sync: bool = True, mode: int = 0o666, room: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file that takes `path`'s place once it is complete. With `sync` it also survives a power cut.

    `room` is a file to use up, if it exists. Writing over it needs no free space.
    """
    partial = path.with_name(f".{path.name}{PARTIAL}")
    partial.unlink(missing_ok=True)  # one that a kill left behind may have another mode
    if room is not None:
        with suppress(FileNotFoundError):
            room.replace(partial)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, mode)) as file:
            yield file
            file.truncate()
            if sync:
                file.flush()
                os.fsync(file.fileno())
        patiently(lambda: partial.replace(path))
    finally:
        partial.unlink(missing_ok=True)
    if sync:
        with suppress(PermissionError):  # not every system lets a folder be opened
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def reserve(path: Path, size: int) -> None:
    """Take up `size` bytes of the disk. They are random, as a file system may compress zeros to nothing."""
    block = os.urandom(min(size, 1 << 20))
    with replacing(path, sync=False) as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])


def append(path: Path, data: bytes) -> None:
    """Append all of `data` or none of it: half a line, left by a full disk, would also spoil the next one."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        if path.is_file():
            os.truncate(path, size)
        raise


@cache
def own_digest() -> str:
    """Equal for two installations of asyncrl only if their source is, as it was at the first call."""
    sources = sorted(Path(__file__).parent.rglob("*.py"), key=Path.as_posix)
    return hashlib.sha256("".join(path.read_text("utf-8") for path in sources).encode()).hexdigest()
