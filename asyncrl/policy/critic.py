"""What a trained algorithm expects of an observation, in the env's own rewards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.algorithms import Algorithm
from asyncrl.algorithms.rewards import RewardScaler
from asyncrl.algorithms.sac import SAC
from asyncrl.config import Config
from asyncrl.envs.spaces import Spaces
from asyncrl.models.base import Model
from asyncrl.models.squashed import SquashedGaussian, TwinCritics


class Critic(nn.Module):
    """Its parts have the names that they have in an algorithm, so that a checkpoint's tensors load into it."""

    def __init__(self, kind: type[Algorithm[Any, Any]], config: Config, spaces: Spaces, model: Model) -> None:
        super().__init__()
        self.model = model
        self.scale_rewards = RewardScaler(config.algo.gamma, config.algo.normalize_rewards)
        self.critics = TwinCritics(spaces, config.model) if issubclass(kind, SAC) else None

    def forward(self, obs: Sequence[Tensor], state: Tensor) -> Tensor:
        """[N], from every leaf of the observation."""
        if self.critics is None:
            scaled = self.model.value(obs, state)
        else:
            assert isinstance(self.model, SquashedGaussian)
            prepared = self.model.encoder.prepare(obs)
            greedy, _ = self.model.forward(prepared, torch.zeros(len(state), self.model.action_size, device="cpu"))
            scaled = self.critics.forward(prepared, greedy).amin(1)
        return scaled / self.scale_rewards.forward(torch.ones_like(scaled))
