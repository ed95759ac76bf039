"""What the runtime asks of a model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from asyncrl.config.schema import ModelConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.models.encoders import build_encoder
from asyncrl.rollout import Rollout


class Model(nn.Module, ABC):
    """The networks that act. The sizes are those of one env's row in a rollout."""

    state_size = 0
    behaviour_size = 0
    summary: str

    def __init__(self, spaces: Spaces, config: ModelConfig) -> None:
        super().__init__()
        self.encoder = build_encoder(spaces, config)
        self.action_size = len(spaces.choices) + spaces.continuous
        self.masked = spaces.mask is not None

    @abstractmethod
    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        """All the randomness of that many actions, as [rows, ...] on the CPU."""

    @abstractmethod
    def act(
        self, obs: Sequence[Tensor], state: Tensor, noise: Tensor | None, envs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of the N `envs`: raw actions, their packed distribution and the next state. No noise is greedy."""

    def prime(self, rollout: Rollout[Tensor]) -> None:
        """Give statistics that have seen nothing yet a start, so that the first update sees sensible numbers."""
        for keeper, values in self.encoder.statistics([x[:-1] for x in rollout.obs]):
            keeper.prime(values, rollout.envs)

    def observe(self, rollout: Rollout[Tensor]) -> None:
        """Move the observation statistics. That changes the policy, so it belongs at the end of an update."""
        for keeper, values in self.encoder.statistics([x[:-1] for x in rollout.obs]):
            keeper.observe(values, rollout.envs)
