"""What the runtime asks of an algorithm."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from asyncrl import references
from asyncrl.config.schema import BUILT_IN_ALGORITHMS, Config
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ConfigError
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.rollout import Rollout


class Algorithm(nn.Module, ABC):
    """Keep all that must outlive an update in parameters and buffers.

    The runtime checkpoints `state_dict()`, and puts it back when an update fails or leaves a non-finite number.
    `heartbeat` is to be called at each gradient step.
    """

    def __init__(self, config: Config, model: ActorCritic, heartbeat: Callable[[], None]) -> None:
        super().__init__()
        self.config, self.model = config, model

    @staticmethod
    @abstractmethod
    def defaults(config: Config, spaces: Spaces) -> dict[str, Any]:
        """Values for the `auto` settings, by dotted key. They may depend on the spaces, never on the machine."""

    @staticmethod
    def build_model(config: Config, spaces: Spaces) -> ActorCritic:
        """The part that is published to the workers and used to act."""
        return ActorCritic(spaces, config.model)

    @abstractmethod
    def update(self, rollout: Rollout[Tensor], steps: int) -> dict[str, Tensor | float]:
        """Learn from one batch and return metrics. `steps` counts the env steps before it."""


def algorithm_for(config: Config) -> type[Algorithm]:
    name = config.algo.name
    found = references.load(BUILT_IN_ALGORITHMS.get(name, name) if isinstance(name, str) else name)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise ConfigError(f"algo.name is {name}, which is no subclass of asyncrl.algorithms.Algorithm.")
    return found
