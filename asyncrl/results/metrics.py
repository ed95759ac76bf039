"""Reading `metrics.jsonl` by seeking, in a time and memory that do not grow with the run."""

import bisect
import contextlib
import functools
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.storage import layout

Row = dict[str, Any]
#: One array for each name, with NaN where a row has no value.
Columns = dict[str, NDArray[np.float64]]
#: From and to, in the unit of the x axis.
Window = tuple[float, float]
_TAIL_BYTES = 64 << 10


def sample(folder: Path, points: int, axis: str = "steps", window: Window | None = None) -> Columns:
    """At most about `points` updates, evenly spread over the run or the window. The last is always among them."""
    path = folder / layout.METRICS
    try:
        stat = path.stat()
        return _sample(path, stat.st_size, stat.st_mtime_ns, points, axis, window)
    except FileNotFoundError:
        return {}


def last_rows(folder: Path) -> list[Row]:
    with contextlib.suppress(FileNotFoundError), (folder / layout.METRICS).open("rb") as file:
        return _rows_before(file, file.seek(0, 2))
    return []


def parse(line: bytes) -> Row | None:
    """None for a line that is damaged, or still being written."""
    with contextlib.suppress(ValueError):
        if line.endswith(b"\n") and isinstance(row := json.loads(line), dict):
            return row
    return None


def as_columns(rows: Iterable[Row]) -> Columns:
    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name, value in row.items() if is_number(value))
    return {name: np.array([x if is_number(x := row.get(name)) else np.nan for row in rows], float) for name in names}


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


@functools.lru_cache(256)
def _sample(path: Path, size: int, modified: int, points: int, axis: str, window: Window | None) -> Columns:
    """`modified` only keeps the cache fresh."""
    with path.open("rb") as file:
        start, end = 0, size
        if window:
            start, end = (_offset_of(file, size, axis, x) for x in window)
        # With a power of two, a growing file keeps giving the same rows, and a live curve does not flicker.
        stride = 1 << ((end - start) // points).bit_length()
        lines, offset = [], start
        while offset < end:
            lines.append(_line_from(file, offset))
            offset = ((file.tell() - len(lines[-1])) // stride + 1) * stride
        rows = [row for row in map(parse, lines) if row]
        # The rows just outside a window carry its curve to the edges.
        before = _rows_before(file, start, most=1)
        after = parse(_line_from(file, end))
        rows = [*before, *rows, *([after] if after else _rows_before(file, size, most=1))]
    return as_columns({row["steps"]: row for row in rows if "steps" in row}.values())


def _line_from(file: IO[bytes], offset: int) -> bytes:
    """The first line that starts at `offset` or later."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()
    return file.readline()


def _offset_of(file: IO[bytes], size: int, axis: str, x: float) -> int:
    """Where the first row starts that has reached `x`."""

    def reached(offset: int) -> float:
        return float((parse(_line_from(file, offset)) or {}).get(axis, math.inf))

    line = _line_from(file, bisect.bisect_left(range(size), x, key=reached))
    return file.tell() - len(line)


def _rows_before(file: IO[bytes], end: int, most: int = 100) -> list[Row]:
    start = file.seek(max(0, end - _TAIL_BYTES))
    lines = file.read(end - start).splitlines(keepends=True)
    return [row for row in map(parse, lines[-most - 1 :]) if row][-most:]
