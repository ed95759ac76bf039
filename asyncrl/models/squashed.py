"""The networks of soft actor-critic."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asyncrl.config.schema import ModelConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.models.base import Model
from asyncrl.models.encoders import build_encoder
from asyncrl.models.memory import Reading, features_of, memory_for
from asyncrl.models.residual import network_for, widths_of
from asyncrl.models.tensors import CPU
from asyncrl.models.values import values_for
from asyncrl.models.zoom import zoom_for

_LOG_STD_RANGE = (-10.0, 2.0)
_NEAR_ONE = 1 - 1e-7


class SquashedGaussian(Model):
    """a = tanh(mean(s) + std(s) * noise), which lies in the raw actions' range of -1 to 1."""

    allows_critic_only = True

    def __init__(self, spaces: Spaces, config: ModelConfig) -> None:
        super().__init__(spaces, config)
        self.network = network_for(config, self.add_memory(config, self.action_size), 2 * self.action_size, 0.01)
        least, most = _LOG_STD_RANGE
        log_std_bias = self.network.last.get_parameter("bias")[self.action_size :]
        nn.init.constant_(log_std_bias, min(max(config.initial_log_std, least), most))
        self.zoom = zoom_for(spaces)
        self.summary = f"{self.input_summary}; actor and twin critics {widths_of(config)}"

    def forward(self, reading: Reading, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Differentiable samples [N, A] for that normal noise, and their log densities [N], in `relative` terms."""
        mean, log_std = self._gaussian(features_of(self.actor_encoder, self.memory, reading))
        u = torch.addcmul(mean, log_std.exp(), noise)
        # log(1 - tanh(u)^2) = 2 (log 2 - u - softplus(-2u)), which stays finite where tanh saturates.
        log_density = 2 * (u + F.softplus(-2 * u)) - log_std - 0.5 * noise.square()
        if self.zoom:
            log_density = log_density + self.zoom.gain.log()
        constant = self.action_size * (2 * math.log(2) + 0.5 * math.log(2 * math.pi))
        return self.relative(u.tanh()), log_density.sum(1) - constant

    def relative(self, raw: Tensor) -> Tensor:
        """Raw actions as the critics take them."""
        return self.zoom.relative(raw) if self.zoom else raw

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        return torch.randn(rows, self.action_size, generator=generator, device=CPU)

    def act(
        self, obs: Sequence[Tensor], state: Tensor, noise: Tensor | None, envs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        features, core = self.acting_features(obs, state)
        mean, log_std = self._gaussian(features)
        actions = (mean if noise is None else torch.addcmul(mean, log_std.exp(), noise)).tanh()
        return actions, mean[:, :0], self.next_state(core, actions)

    def encode_actions(self, actions: Tensor) -> Tensor:
        return self.relative(actions)

    def _gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.network.forward(features).chunk(2, 1)
        log_std = log_std.clamp(*_LOG_STD_RANGE)
        if not self.zoom:
            return mean, log_std
        # The zoom comes before the tanh, which can then still reach the whole Box.
        centre = self.zoom.centre.clamp(-_NEAR_ONE, _NEAR_ONE)
        slope = self.zoom.gain / (1 - centre * centre)
        return torch.addcmul(0.5 * ((1 + centre) / (1 - centre)).log(), slope, mean), log_std + slope.log()


class TwinCritics(nn.Module):
    """Two Q networks on an encoder and any memory of their own. They read what the actor's encoder has prepared."""

    def __init__(self, spaces: Spaces, config: ModelConfig) -> None:
        super().__init__()
        self.encoder = build_encoder(spaces, config)
        self.values = values_for(config, huber=False)
        self.memory = memory_for(config, self.encoder.size, spaces.continuous)
        sizes = self.encoder.size + (self.memory.size if self.memory else 0) + spaces.continuous, self.values.size
        self.first, self.second = network_for(config, *sizes, 0.1), network_for(config, *sizes, 0.1)

    def forward(self, reading: Reading, actions: Tensor) -> Tensor:
        """[2, N, values.size]"""
        return self._twins(features_of(self.encoder, self.memory, reading), actions)

    def lower_value(self, reading: Reading, actions: Tensor) -> Tensor:
        """[N], with a gradient for the actions alone."""
        with torch.no_grad():
            features = features_of(self.encoder, self.memory, reading)
        return self.values.mean(self._twins(features, actions)).amin(0)

    def _twins(self, features: Tensor, actions: Tensor) -> Tensor:
        x = torch.cat([features, actions], 1)
        return torch.stack([self.first.forward(x), self.second.forward(x)])
