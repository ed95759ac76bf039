"""What a worker asks of a rollout loop."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod

from asyncrl.collection.worker.messages import Collected
from asyncrl.envs.messages import EnvRules
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array


class Collector(ABC):
    """The defaults suit plain envs: the supervisor holds their deadlines, and they do nothing between rollouts."""

    @abstractmethod
    def fill(self, slot: Rollout[Array]) -> Collected: ...

    def news(self) -> Collected:
        return Collected()

    def retune(self, rules: EnvRules) -> None:
        return None

    def idle(self, channel: socket.socket) -> None:
        return None

    def stop(self) -> None:
        return None
