"""Shuffling a batch into minibatches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from asyncrl.models.actor_critic import Inputs


def minibatches(inputs: Inputs, targets: Sequence[Tensor], size: int) -> Iterator[tuple[Inputs, list[Tensor]]]:
    """One pass over a batch in near-equal parts of about `size` steps. `targets` are [T * B, ...], and stay flat.

    A model with memory gets whole columns, so that its state is right at every step.
    """
    total, device = len(targets[0]), targets[0].device
    units = total if inputs.starts is None else inputs.starts.shape[1]
    axis = 0 if inputs.starts is None else 1
    if inputs.starts is not None:
        targets = [x.unflatten(0, inputs.starts.shape) for x in targets]
    for index in torch.randperm(units).to(device).tensor_split(min(units, max(1, round(total / size)))):
        mask, previous, starts = (
            None if x is None else x.index_select(axis, index) for x in (inputs.mask, inputs.previous, inputs.starts)
        )
        state = None if inputs.state is None else inputs.state.index_select(0, index)
        part = Inputs([x.index_select(axis, index) for x in inputs.prepared], mask, previous, starts, state)
        yield part, [x.index_select(axis, index).flatten(0, axis) for x in targets]
