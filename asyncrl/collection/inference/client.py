"""A worker's connection to the inference server."""

import socket
import time

from asyncrl.errors import Phase
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.rollout.data import Array
from asyncrl.rollout.inference_buffers import REPLY, REQUEST, InferenceBuffers

_BEAT_S = 0.1


class InferenceClient:
    """One policy on the inference server. `board` is the number in the arena of the weights that it acts with."""

    def __init__(
        self, connection: InferenceConnection, buffers: InferenceBuffers, first_row: int, policy: int = 0
    ) -> None:
        self._connection, self._buffers, self._first, self._policy = connection, buffers, first_row, policy
        self.board = 0

    def pin(self, version: int | None) -> None:
        """The server always uses the latest weights."""

    def act(self, obs: list[Array], state: Array, envs: Array) -> tuple[Array, Array, Array, int]:
        buffers, rows = self._buffers, slice(self._first, self._first + len(state))
        for leaf, values in zip(buffers.obs, obs, strict=True):
            leaf[rows] = values
        buffers.state[rows], buffers.envs[rows] = state, envs
        version = self._connection.ask(REQUEST.pack(self._policy, self.board, self._first, len(state)))
        return buffers.actions[rows], buffers.behaviour[rows], buffers.next_state[rows], version


class InferenceConnection:
    """Asks the inference server, and keeps asking while a dead one is replaced. That wait is the server's deadline."""

    def __init__(self, buffers: InferenceBuffers, heartbeat: Heartbeat) -> None:
        self._buffers, self._heartbeat = buffers, heartbeat
        self._connection: socket.socket | None = None

    def ask(self, request: bytes) -> int:
        while True:
            self._heartbeat.proceed(Phase.WAIT)
            try:
                return self._ask(request)
            except OSError:
                if self._connection is not None:
                    self._connection.close()
                self._connection = None
                time.sleep(_BEAT_S / 2)

    def _ask(self, request: bytes) -> int:
        if self._connection is None:
            if not (port := int(self._buffers.port[0])):
                raise ConnectionRefusedError
            self._connection = socket.create_connection(("127.0.0.1", port), _BEAT_S)
            self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._connection.sendall(self._buffers.token.tobytes())
            if self._connection.getsockname()[1] == port:  # with no listener, a socket can connect to itself
                raise ConnectionRefusedError
        self._connection.sendall(request)
        reply = b""
        while len(reply) < REPLY.size:
            try:
                if not (data := self._connection.recv(REPLY.size - len(reply))):
                    raise ConnectionResetError
                reply += data
            except TimeoutError:
                self._heartbeat.proceed(Phase.WAIT)
        return int(REPLY.unpack(reply)[0])
