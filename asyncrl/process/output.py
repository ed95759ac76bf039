"""What children print: drained at once so that they never block, and kept within a cap."""

from collections.abc import Callable
from pathlib import Path

from asyncrl.files import append

LOG_CAP_BYTES = 1 << 20
_TAIL_BYTES = 2000
_TAIL_LINES = 12
_LONGEST_WORD = 500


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
        if (excess := len(self._unsaved) - LOG_CAP_BYTES // 4) > 0:
            del self._unsaved[:excess]
            del self._unsaved[: _cut_word(self._unsaved)]
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]

    def tail(self) -> str:
        tail = self._tail[_cut_word(self._tail) :] if len(self._tail) == _TAIL_BYTES else self._tail
        return "\n".join(tail.decode(errors="replace").splitlines()[-_TAIL_LINES:])

    def take(self) -> bytes:
        data, self._unsaved = bytes(self._unsaved), bytearray()
        return data


def _cut_word(data: bytes | bytearray) -> int:
    """The length of the first word of output whose start was dropped. Half a secret would escape its mask."""
    return min((at for gap in b" \n" if (at := data.find(gap, 0, _LONGEST_WORD)) >= 0), default=_LONGEST_WORD)


def save(path: Path, data: bytes, redact: Callable[[str], str]) -> None:
    """Append to a log. At the cap, its older half makes room."""
    data = redact(data.decode(errors="replace")).encode()[-LOG_CAP_BYTES // 2 :]
    if path.exists() and path.stat().st_size + len(data) > LOG_CAP_BYTES:
        path.write_bytes(b"[earlier output dropped]\n" + (path.read_bytes() + data)[-LOG_CAP_BYTES // 2 :])
    else:
        append(path, data)
