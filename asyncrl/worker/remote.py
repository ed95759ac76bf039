"""The policy as a worker sees it, and the client for the inference server."""

from __future__ import annotations

import socket
import time
from typing import Protocol

from asyncrl.errors import Phase
from asyncrl.process.pulse import Pulse
from asyncrl.rollout.data import Array
from asyncrl.rollout.desk import REPLY, REQUEST, Desk

_BEAT_S = 0.1


class Acting(Protocol):
    def pin(self, version: int | None) -> None: ...

    def act(self, obs: list[Array], state: Array, envs: Array) -> tuple[Array, Array, Array, int]: ...


class RemoteActor:
    """Asks the inference server, and keeps asking while a dead one is replaced. That wait is the server's deadline."""

    def __init__(self, desk: Desk, first_row: int, pulse: Pulse) -> None:
        self._desk, self._first, self._pulse = desk, first_row, pulse
        self._connection: socket.socket | None = None

    def pin(self, version: int | None) -> None:
        """The server always uses the latest weights."""

    def act(self, obs: list[Array], state: Array, envs: Array) -> tuple[Array, Array, Array, int]:
        desk, rows = self._desk, slice(self._first, self._first + len(state))
        for leaf, values in zip(desk.obs, obs, strict=True):
            leaf[rows] = values
        desk.state[rows], desk.envs[rows] = state, envs
        while True:
            self._pulse.proceed(Phase.WAIT)
            try:
                version = self._ask(len(state))
            except OSError:
                if self._connection is not None:
                    self._connection.close()
                self._connection = None
                time.sleep(_BEAT_S / 2)
            else:
                return desk.actions[rows], desk.behaviour[rows], desk.next_state[rows].copy(), version

    def _ask(self, count: int) -> int:
        if self._connection is None:
            if not (port := int(self._desk.port[0])):
                raise ConnectionRefusedError
            self._connection = socket.create_connection(("127.0.0.1", port), _BEAT_S)
            self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._connection.sendall(self._desk.token.tobytes())
            if self._connection.getsockname()[1] == port:  # with no listener, a socket can connect to itself
                raise ConnectionRefusedError
        self._connection.sendall(REQUEST.pack(self._first, count))
        reply = b""
        while len(reply) < REPLY.size:
            try:
                if not (data := self._connection.recv(REPLY.size - len(reply))):
                    raise ConnectionResetError
                reply += data
            except TimeoutError:
                self._pulse.proceed(Phase.WAIT)
        return int(REPLY.unpack(reply)[0])
