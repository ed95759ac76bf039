"""What children print: drained at once so that they never block, and kept within a cap."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from asyncrl.files import append

LOG_CAP_BYTES = 1 << 20
_TAIL_BYTES = 2000
_TAIL_LINES = 12


class Output:
    """The output of one child and of its replacements."""

    def __init__(self) -> None:
        self._unsaved = bytearray()
        self._tail = b""

    def begin(self, heading: str) -> None:
        self._unsaved += f"--- {heading} ---\n".encode()
        self._tail = b""

    def add(self, data: bytes) -> None:
        self._unsaved += data
        del self._unsaved[: -LOG_CAP_BYTES // 4]
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def tail(self) -> str:
        return "\n".join(self._tail.decode(errors="replace").splitlines()[-_TAIL_LINES:])

    def take(self) -> bytes:
        data, self._unsaved = bytes(self._unsaved), bytearray()
        return data


def save(path: Path, data: bytes, redact: Callable[[str], str]) -> None:
    """Append to a log. At the cap, its older half makes room."""
    data = redact(data.decode(errors="replace")).encode()[-LOG_CAP_BYTES // 2 :]
    if path.exists() and path.stat().st_size + len(data) > LOG_CAP_BYTES:
        path.write_bytes(b"[earlier output dropped]\n" + (path.read_bytes() + data)[-LOG_CAP_BYTES // 2 :])
    else:
        append(path, data)
