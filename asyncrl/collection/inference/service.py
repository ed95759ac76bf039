"""One copy of each policy for all workers: it answers whichever requests are ready, as one batch."""

import contextlib
import hmac
import secrets
import selectors
import socket
from dataclasses import dataclass

import numpy as np
import torch

from asyncrl.agents.policies import Policies
from asyncrl.agents.roster import has_agents
from asyncrl.config import Config
from asyncrl.envs.spaces import Description, Spaces
from asyncrl.errors import Phase
from asyncrl.models.tensors import choose_device
from asyncrl.policy.actor import Actor
from asyncrl.process.serve import Service
from asyncrl.process.system import Segment
from asyncrl.rollout.arena import ArenaPlan
from asyncrl.rollout.inference_buffers import REPLY, REQUEST, TOKEN_BYTES
from asyncrl.seeds import Seeds

_BEAT_S = 0.1
_Requests = list[tuple[socket.socket, range]]


@dataclass
class _Client:
    received: bytes = b""
    trusted: bool = False


class InferenceServer(Service):
    def serve(self, config: Config, spaces: Description, segment: Segment, plan: ArenaPlan, seeds: Seeds) -> None:
        """Serve until interrupted."""
        self.heartbeat.enter(Phase.MODEL)
        torch.set_num_threads(1)
        arena = plan.open(segment.map())
        self._arena, self._config, self._seeds = arena, config, seeds
        self._buffers = buffers = arena.inference
        self._device = choose_device(config.learner.device, large=True)
        #: By policy and board. Those of self-play's snapshots are built when they are first asked for.
        self._actors: dict[tuple[int, int], Actor] = {}
        if has_agents(spaces):
            self._policies = Policies(spaces, config).learning
        else:
            self._actors[0, 0] = Actor(config, Spaces(spaces), arena.weights, int(seeds), self._device)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            buffers.token[:] = list(secrets.token_bytes(TOKEN_BYTES))
            buffers.port[0] = listener.getsockname()[1]
            while True:
                self.heartbeat.proceed(Phase.LOOP)
                for (policy, board), requests in self._gather(selector, listener).items():
                    self._answer(policy, board, requests)

    def _gather(self, selector: selectors.BaseSelector, listener: socket.socket) -> dict[tuple[int, int], _Requests]:
        """By policy and board."""
        requests: dict[tuple[int, int], _Requests] = {}
        for key, _ in selector.select(_BEAT_S):
            connection, client = key.fileobj, key.data
            assert isinstance(connection, socket.socket)
            if connection is listener:
                with contextlib.suppress(ConnectionError):
                    accepted, _ = listener.accept()
                    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(accepted, selectors.EVENT_READ, _Client())
            elif not self._receive(connection, client):
                selector.unregister(connection)
                connection.close()
            elif client.trusted and len(client.received) == REQUEST.size:
                policy, board, first, count = REQUEST.unpack(client.received)
                client.received = b""
                requests.setdefault((policy, board), []).append((connection, range(first, first + count)))
        return requests

    def _receive(self, connection: socket.socket, client: _Client) -> bool:
        """Read what has arrived. False if the peer has gone, or does not know the token in shared memory."""
        try:
            data = connection.recv(64)
        except OSError:
            return False
        client.received += data
        if not client.trusted and len(client.received) >= TOKEN_BYTES:
            token, client.received = client.received[:TOKEN_BYTES], client.received[TOKEN_BYTES:]
            client.trusted = hmac.compare_digest(token, self._buffers.token.tobytes())
            return client.trusted
        return bool(data)

    def _actor_for(self, policy: int, board: int) -> Actor:
        if (policy, board) not in self._actors:
            self.heartbeat.enter(Phase.MODEL)
            spec, weights, seed = self._policies[policy], self._arena.boards[board], self._seeds.at(policy, board)
            config = spec.config(self._config)
            self._actors[policy, board] = Actor(config, spec.spaces, weights, int(seed), self._device, f"{spec.name}/")
        return self._actors[policy, board]

    def _answer(self, policy: int, board: int, requests: _Requests) -> None:
        actor = self._actor_for(policy, board)
        self.heartbeat.enter(Phase.POLICY)
        buffers = self._arena.policies[policy].inference if self._arena.policies else self._buffers
        rows = np.array([row for _, wanted in requests for row in wanted])
        obs = [leaf[rows] for leaf in buffers.obs]
        actions, behaviour, state, version = actor.act(obs, buffers.state[rows], buffers.envs[rows])
        buffers.actions[rows], buffers.behaviour[rows], buffers.next_state[rows] = actions, behaviour, state
        reply = REPLY.pack(version)
        for connection, _ in requests:
            with contextlib.suppress(OSError):  # a worker that has died is noticed at the next read
                connection.send(reply)
