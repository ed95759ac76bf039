"""The networks that value the next observation."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from asyncrl.models.encoders import Part
from asyncrl.models.tensors import lerp_each


class Target[N: nn.Module](nn.Module):
    """A lagging copy of a network, always in evaluation mode. Give it inputs that the source has prepared."""

    def __init__(self, source: N) -> None:
        super().__init__()
        self.network = copy.deepcopy(source).requires_grad_(False).eval()
        self._ours: list[Tensor] = list(self.network.parameters())
        self._theirs: list[Tensor] = list(source.parameters())
        # The buffers of an encoder's parts serve only to prepare inputs.
        unused = {inner for part in source.modules() if isinstance(part, Part) for inner in part.modules()}
        pairs = zip(self.network.modules(), source.modules(), strict=True)
        self._buffered = [pair for pair in pairs if pair[1] not in unused and list(pair[1].buffers(recurse=False))]

    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def follow(self, rate: float) -> None:
        """Parameters move by that share of the way. Buffers, such as batch normalisation's averages, are copied."""
        lerp_each(self._ours, self._theirs, rate)
        for ours, theirs in self._buffered:
            for name, buffer in theirs.named_buffers(recurse=False):
                ours.get_buffer(name).copy_(buffer)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """For the pass that picks the next action, which must see no dropout and move no batch statistics."""
    was_training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(was_training)
