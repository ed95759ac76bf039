"""A saved replay: records that are only ever appended, in files that are deleted as their steps get too old.

Each record covers a span of the run's steps, and the next begins where it ends. So whatever is missing or damaged
shows as a gap, and the records up to a checkpoint's step are the replay as it was at that checkpoint.
"""

import contextlib
import errno
import math
import os
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

FOLDER, SET_ASIDE = "replay", "set-aside"
#: A whole replay is this many files, so that deleting one, or damage to it, takes only a small part.
FILES = 32
_PATTERN = f"step-{'[0-9]' * 12}.replay"
_MAGIC = b"asyncrl2"
_HEADER, _CHECKSUM = struct.Struct("<8sqqq?qI"), struct.Struct("<I")
_HEADER_BYTES = _HEADER.size + _CHECKSUM.size


@dataclass(frozen=True)
class Span:
    """`steps` were stored between two steps of the run. Their streams go on from the span before if it `continues`."""

    first: int
    last: int
    steps: int
    continues: bool


@dataclass(frozen=True)
class Record:
    span: Span
    name: str
    offset: int
    size: int
    checksum: int


@dataclass
class _File:
    """`name` is relative to the log's folder. Whatever lies past the `records` is of no use."""

    name: str
    first: int
    records: list[Record] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.records[-1].offset + self.records[-1].size if self.records else 0

    def steps(self, until: float = math.inf) -> int:
        return sum(record.span.steps for record in self.records if record.span.last <= until)


class ReplayLog:
    """The records of one policy. `folder` says where they are by now, as the run's directory may be moved."""

    def __init__(self, folder: Callable[[], Path], checkpoint_step: int) -> None:
        """Finds the records up to the checkpoint. Nothing on the disk is changed before `take_over`."""
        self._folder, self._began = folder, checkpoint_step
        root = folder()
        self._files = [_scan(root, path, checkpoint_step) for path in files_in(root)]
        self._open: _File | None = None

    def newest(self, steps: int) -> tuple[int | None, list[Record]]:
        """The run's step that the newest `steps` should reach back to, and the records that hold them, oldest first."""
        first, records = None, []
        for file in reversed(self._in_use):
            for record in reversed(file.records):
                records.append(record)
                if (steps := steps - record.span.steps) <= 0:
                    return record.span.first, records[::-1]
            first = file.first
        return first, records[::-1]

    def read(self, record: Record) -> bytes | None:
        """None if it is damaged."""
        with contextlib.suppress(OSError), (self._folder() / record.name).open("rb") as file:
            file.seek(record.offset)
            if zlib.crc32(content := file.read(record.size)) == record.checksum:
                return content
        return None

    def take_over(self, *, set_aside: bool) -> None:
        """Remove what lies past the checkpoint, as the run is about to take those steps again."""
        root = self._folder()
        for file in self._files[::-1]:
            path = root / file.name
            if not file.records:
                self._remove(file)
                continue
            if path.stat().st_size > file.size:
                os.truncate(path, file.size)
            if set_aside and path.parent == root:
                (root / SET_ASIDE).mkdir(exist_ok=True)
                path.replace(root / SET_ASIDE / path.name)
                file.name = f"{SET_ASIDE}/{path.name}"

    def append(self, span: Span, content: bytes, most_steps: int, most_bytes: float) -> None:
        """Write all of the record or none of it. The limits are those of the whole replay."""
        (root := self._folder()).mkdir(parents=True, exist_ok=True)
        file = self._open
        is_full = file is None or file.steps() >= most_steps / FILES or file.size >= most_bytes / FILES
        if file is None or is_full or not (root / file.name).exists():
            file = _File(f"step-{span.first:012d}.replay", span.first)
        checksum = zlib.crc32(content)
        header = _HEADER.pack(_MAGIC, span.first, span.last, span.steps, span.continues, len(content), checksum)
        path = root / file.name
        try:
            with path.open("r+b" if file.records else "wb") as out:
                out.seek(file.size)
                out.writelines((header, _CHECKSUM.pack(zlib.crc32(header)), content))
                out.flush()
                os.fsync(out.fileno())
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, file.size) if file.records else path.unlink()
            raise
        file.records.append(Record(span, file.name, file.size + _HEADER_BYTES, len(content), checksum))
        if file is not self._open:
            self._files.append(file)
            self._open = file

    def prune(self, checkpoint_step: int, most_steps: int, most_bytes: float) -> None:
        """Keep the replay as it was at the checkpoint, for a crash, and as it is now, for the next checkpoint."""
        windows = (self._window(until, most_steps, most_bytes) for until in (checkpoint_step, math.inf))
        needed = {file.name for window in windows for file in window}
        for file in [file for file in self._files if file.name not in needed]:
            self._remove(file)

    @property
    def _in_use(self) -> list[_File]:
        return [file for file in self._files if file.first < self._began and not file.name.startswith(SET_ASIDE)]

    def _window(self, until: float, most_steps: int, most_bytes: float) -> Iterator[_File]:
        steps = size = 0
        for file in (file for file in reversed(self._files) if file.first < until):
            if steps >= most_steps or (steps and size + file.size > most_bytes):
                return
            steps, size = steps + file.steps(until), size + file.size
            yield file

    def _remove(self, file: _File) -> None:
        (self._folder() / file.name).unlink(missing_ok=True)
        self._files.remove(file)


def files_in(folder: Path, *, every_policy: bool = False) -> list[Path]:
    """Oldest first, with those that were set aside."""
    found = folder.rglob(_PATTERN) if every_policy else (*folder.glob(_PATTERN), *(folder / SET_ASIDE).glob(_PATTERN))
    return sorted(found, key=lambda path: path.name)


def give_up(folder: Path, size: int) -> bool:
    """Delete the oldest files under `folder` until `size` bytes have come free. Returns whether there were any."""
    freed = False
    for path in files_in(folder, every_policy=True):
        if size <= 0:
            break
        with contextlib.suppress(OSError):
            taken = path.stat().st_size
            path.unlink()
            size, freed = size - taken, True
    return freed


def shortfall(run_dir: Path, size: int) -> int:
    """By how many bytes the disk lacks room for `size` more. Some network file systems report no size at all."""
    usage = shutil.disk_usage(run_dir)
    return max(0, size - usage.free) if usage.total else 0


def is_full_disk(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _scan(root: Path, path: Path, until: int) -> _File:
    """The records up to that step, and up to the first whose header is damaged or whose end is missing."""
    found = _File(path.relative_to(root).as_posix(), int(path.stem.removeprefix("step-")))
    with contextlib.suppress(OSError, struct.error), path.open("rb") as file:
        length = path.stat().st_size
        while True:
            file.seek(found.size)
            header = file.read(_HEADER.size)
            magic, first, last, steps, continues, size, checksum = _HEADER.unpack(header)
            sound = magic == _MAGIC and file.read(_CHECKSUM.size) == _CHECKSUM.pack(zlib.crc32(header))
            if not sound or last > until or file.tell() + size > length:
                break
            found.records.append(Record(Span(first, last, steps, continues), found.name, file.tell(), size, checksum))
    return found
