"""Message boundaries on a byte stream."""

import struct

_HEADER = struct.Struct("!Q")


def frame(payload: bytes) -> bytes:
    return _HEADER.pack(len(payload)) + payload


class Unframer:
    """Gives back whole payloads only, so a sender that dies in mid-message delivers nothing."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        if not self._buffer and len(data) >= _HEADER.size and _HEADER.unpack_from(data)[0] == len(data) - _HEADER.size:
            return [data[_HEADER.size :]]  # nearly always, a piece is one whole message
        self._buffer += data
        payloads = []
        while len(self._buffer) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            payloads.append(bytes(self._buffer[_HEADER.size : end]))
            del self._buffer[:end]
        return payloads
