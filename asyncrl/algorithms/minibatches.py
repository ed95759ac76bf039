"""Shuffling a batch into minibatches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from asyncrl.models.actor_critic import Inputs


def minibatches(inputs: Inputs, targets: Sequence[Tensor], size: int) -> Iterator[tuple[Inputs, Sequence[Tensor]]]:
    """One pass over a batch in near-equal parts of about `size` steps. `targets` are [T * B, ...], and stay flat.

    A model with memory gets whole columns, so that its state is right at every step.
    """
    total, device = len(targets[0]), targets[0].device
    units, axis = (total, 0) if inputs.starts is None else (inputs.starts.shape[1], 1)
    count = min(units, max(1, round(total / size)))
    order = torch.randperm(units).to(device)

    def cut(x: Tensor | None, axis: int) -> Sequence[Any]:
        return [None] * count if x is None else x.index_select(axis, order).tensor_split(count, axis)

    prepared = zip(*(cut(x, axis) for x in inputs.prepared), strict=True)
    others = (cut(inputs.mask, axis), cut(inputs.previous, axis), cut(inputs.starts, axis), cut(inputs.state, 0))
    parts = (Inputs(*fields) for fields in zip(prepared, *others, strict=True))
    if inputs.starts is None:
        return zip(parts, zip(*(cut(x, 0) for x in targets), strict=True), strict=True)
    columns = ([part.flatten(0, 1) for part in cut(x.unflatten(0, inputs.starts.shape), 1)] for x in targets)
    return zip(parts, zip(*columns, strict=True), strict=True)
