"""The network of `model.network=residual`, after SimbaV2 (Lee et al., 2025) and FlashSAC."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asyncrl.config.schema import ModelConfig
from asyncrl.models.layers import MLP

_EXPANSION = 2


def network_for(config: ModelConfig, inputs: int, outputs: int, output_gain: float) -> MLP | Residual:
    """What follows an encoder."""
    kind = Residual if config.network == "residual" else MLP
    return kind([inputs, *config.hidden, outputs], config.activation, output_gain)


def widths_of(config: ModelConfig) -> str:
    return f"{config.hidden}" + ", residual" * (config.network == "residual")


def unit_rows(networks: nn.Module) -> list[Tensor]:
    """The weights whose rows an optimiser must keep at length 1.

    A normalisation follows each, so their length changes nothing but how far a gradient step turns them. Left alone
    they grow, and learning slows to a halt.
    """
    return [weight for block in networks.modules() if isinstance(block, _Block) for weight in (block.up, block.down)]


class Residual(nn.Module):
    """Has a normalised residual block for each hidden width, where `MLP` has a layer."""

    def __init__(self, sizes: Sequence[int], activation: str, output_gain: float) -> None:
        super().__init__()
        *widths, outputs = sizes
        act = torch.tanh_ if activation == "tanh" else torch.relu_
        pairs = enumerate(pairwise(widths))
        self.blocks = nn.Sequential(*(_Block(before, width, act, i == 0) for i, (before, width) in pairs))
        self.gain = nn.Parameter(torch.ones(widths[-1])) if len(self.blocks) else None
        self.last = _linear(widths[-1], outputs, output_gain)

    def train(self, mode: bool = True) -> Self:
        """It has no modes, and walking its layers twice an update would show in short ones."""
        return self

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks.forward(x)
        if self.gain is not None:
            x = x * (x * x).mean(1, keepdim=True).add(1e-6).rsqrt() * self.gain
        return self.last.forward(x)


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, activation: Callable[[Tensor], Tensor], first: bool) -> None:
        super().__init__()
        wide, self._activation = _EXPANSION * width, activation
        self.entry = _linear(inputs, width) if first or inputs != width else None
        self.up, self.down = _linear(width, wide).weight, _linear(wide, width).weight
        self.after_up, self.after_down = nn.LayerNorm(wide), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        if self.entry is not None:
            x = self.entry.forward(x)
        inner = self._activation(self.after_up.forward(F.linear(x, self.up)))
        return x + self._activation(self.after_down.forward(F.linear(inner, self.down)))


def _linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.copy_(gain * F.normalize(torch.randn(outputs, inputs), dim=1))
        layer.bias.zero_()
    return layer
