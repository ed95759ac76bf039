"""What a trained algorithm expects of an observation, in the env's own rewards."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.algorithms import Algorithm
from asyncrl.algorithms.sac import SAC
from asyncrl.config import Config
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import CheckpointError
from asyncrl.models.base import Model
from asyncrl.models.squashed import SquashedGaussian, TwinCritics


class Critic(nn.Module):
    """Its parts have the names that they have in an algorithm, so that a checkpoint's tensors load into it."""

    def __init__(self, kind: type[Algorithm[Any, Any]], config: Config, spaces: Spaces, model: Model) -> None:
        super().__init__()
        self.model = model
        self.scale_rewards = kind.reward_scaler(config)
        self.critics = TwinCritics(spaces, config.model) if issubclass(kind, SAC) else None
        self._misfit: str | None = None

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """A user's algorithm may have replaced these parts. Its policy must still act, so only `forward` objects."""
        wanted = self.state_dict()
        misfits = [name for name, ours in wanted.items() if name not in tensors or tensors[name].shape != ours.shape]
        if misfits:
            self._misfit = misfits[0]
        else:
            self.load_state_dict({name: tensors[name] for name in wanted})

    def forward(self, obs: Sequence[Tensor], state: Tensor) -> Tensor:
        """[N], from every leaf of the observation."""
        if self._misfit:
            raise CheckpointError(f"This policy gives no values, as its algorithm saved no fitting {self._misfit}.")
        if self.critics is None:
            scaled = self.model.value(obs, state)
        elif self.critics.memory:
            raise ValueError("This policy gives no values: the critics of sac have a memory that acting does not keep.")
        else:
            assert isinstance(self.model, SquashedGaussian)
            prepared = self.model.encoder.prepare(obs)
            greedy, _ = self.model.forward(prepared, torch.zeros(len(state), self.model.action_size, device="cpu"))
            scaled = self.critics.lower_value(prepared, greedy)
        return scaled / self.scale_rewards.forward(torch.ones_like(scaled))
