"""The plain networks that models are made of."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MANY_ROWS = 192


def orthogonal[Layer: (nn.Linear, nn.Conv2d)](layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


class MLP(nn.Module):
    def __init__(self, sizes: Sequence[int], activation: str, output_gain: float) -> None:
        super().__init__()
        *hidden, last = (nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.layers = nn.ModuleList([*map(orthogonal, hidden), orthogonal(last, output_gain)])
        self._activation = torch.tanh_ if activation == "tanh" else torch.relu_
        self._apply(lambda tensor: tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move to another device may replace the parameters."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        # At these sizes, calling each layer as a module would cost as much as its arithmetic.
        self._tensors: list[Any] = [(layer.weight, layer.bias) for layer in self.layers]
        return self

    @property
    def last(self) -> nn.Module:
        return self.layers[-1]

    def train(self, mode: bool = True) -> Self:
        """It has no modes, and walking its layers twice an update would show in short ones."""
        return self

    def forward(self, x: Tensor) -> Tensor:
        tensors, activation = self._tensors, self._activation
        if isinstance(rows := x.shape[0], int) and rows >= _MANY_ROWS and x.is_cpu and activation is torch.tanh_:
            tensors, activation = _for_sigmoid(tensors), torch.sigmoid_
        for weight, bias in tensors[:-1]:
            x = activation(F.linear(x, weight, bias))
        return F.linear(x, *tensors[-1])


def _for_sigmoid(tensors: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """The weights with which a sigmoid network equals the tanh one, by tanh(y) = 2 sigmoid(2y) - 1.

    On some CPUs torch's sigmoid is ten times faster than its tanh.
    """
    changed = []
    for i, (weight, bias) in enumerate(tensors):
        takes_sigmoid, feeds_sigmoid = i > 0, i < len(tensors) - 1
        if takes_sigmoid:
            bias = bias - weight.sum(1)
        changed.append((weight * 2.0 ** (takes_sigmoid + feeds_sigmoid), bias + bias if feeds_sigmoid else bias))
    return changed


def nature_cnn(channels: int) -> list[nn.Module]:
    """Mnih et al. (2015)."""
    shapes = ((channels, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))
    return [layer for shape in shapes for layer in (orthogonal(nn.Conv2d(*shape)), nn.ReLU(inplace=True))]


def impala_cnn(channels: int) -> list[nn.Module]:
    """The residual network of Espeholt et al. (2018)."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((channels, 16, 32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, 2, 1), _Residual(outputs)]
        layers.append(_Residual(outputs))
    return [*layers, nn.ReLU()]


def grid_cnn(channels: int, side: int, *, wide: bool) -> list[nn.Module]:
    """For boards and mazes, where every cell counts: no stride until the grid is large."""
    first = nn.Conv2d(channels, 64, 4, padding=2) if wide else nn.Conv2d(channels, 16, 3)
    layers: list[nn.Module] = [orthogonal(first), nn.ReLU(inplace=True)]
    if side > 16:
        layers += [orthogonal(nn.Conv2d(first.out_channels, 32, 3, 2)), nn.ReLU(inplace=True)]
    return layers


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x.relu()).relu())
        return x + y
