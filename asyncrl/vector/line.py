"""The user's thread's end of the socket to one worker process."""

import contextlib
import select
import selectors
import socket
import sys

from asyncrl.process.framing import Unframer, frame


class Line:
    """It never blocks: a worker that waits to be read must not find the user's thread waiting to write."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.socket = end
        self.unsent = bytearray()
        #: How many envs have a request that no reply has named yet.
        self.owed = 0
        self._unframer = Unframer()
        self._abandoned = False
        if sys.platform == "linux":
            self._poll = select.poll()
            self._poll.register(end, select.POLLIN)

    @property
    def events(self) -> int:
        return selectors.EVENT_READ | (selectors.EVENT_WRITE if self.unsent else 0)

    def send(self, request: bytes, envs: int) -> None:
        self.owed += envs
        self.unsent += frame(request)
        self.flush()

    def abandon(self) -> None:
        """Send and read no more, as the place in either stream is not known."""
        self._abandoned = True

    def flush(self) -> None:
        if self._abandoned:
            self.unsent.clear()
            return
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the supervisor is about to report the worker as lost
            self.unsent.clear()

    def await_reply(self, timeout_ms: int) -> None:
        """Where there is a quick way to, sleep until there is something to read."""
        if sys.platform == "linux":
            self._poll.poll(timeout_ms)

    def read(self) -> list[bytes] | None:
        """The replies that the next piece of data completes, or None if there will be no more."""
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return []
        except OSError:
            return None
        return self._unframer.feed(data) if data and not self._abandoned else None

    def read_rest(self) -> list[bytes]:
        """The replies that a worker sent before it ended."""
        replies = []
        with contextlib.suppress(OSError):
            while not self._abandoned and (data := self.socket.recv(1 << 16)):
                replies += self._unframer.feed(data)
        return replies

    def is_our_turn(self) -> bool:
        """Whether the worker can do nothing until the user's thread acts. The supervisor's thread asks."""
        if not self.owed or self.socket.fileno() < 0:
            return True
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, self.events)
            return bool(selector.select(0))
