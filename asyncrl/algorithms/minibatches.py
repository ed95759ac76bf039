"""Cutting batches into minibatches, and joining them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from asyncrl.models.actor_critic import Inputs
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Axes, combine, final_rows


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


def column_groups(rollout: Rollout[Tensor], size: int, epochs: int) -> Iterator[Rollout[Tensor]]:
    """Passes over a batch in rollouts of whole columns, of about `size` steps each."""
    columns = len(rollout.envs)
    count = min(columns, max(1, round(rollout.rewards.numel() / size)))
    if count == 1:
        yield from [rollout] * epochs
        return
    for _ in range(epochs):
        for index in torch.randperm(columns).to(rollout.rewards.device).tensor_split(count):
            yield _columns_of(rollout, index)


def _columns_of(rollout: Rollout[Tensor], index: Tensor) -> Rollout[Tensor]:
    def take(axes: Axes, tensor: Tensor) -> Tensor:
        return tensor if axes is Axes.TRUNCATION else tensor.index_select(axes.column_axis, index)

    group = combine(take, rollout)
    if len(rollout.final_obs[0]):
        rows = final_rows(rollout.truncated).index_select(1, index)[group.truncated]
        group.final_obs = [leaf[rows] for leaf in rollout.final_obs]
    return group


def joined(rollouts: Sequence[Rollout[Tensor]]) -> Rollout[Tensor]:
    """Batches of equal length, side by side."""
    # Final observations are kept in the order of their rows.
    order = torch.cat([rollout.truncated.nonzero()[:, 0] for rollout in rollouts]).argsort(stable=True)

    def join(axes: Axes, *parts: Tensor) -> Tensor:
        return torch.cat(parts)[order] if axes is Axes.TRUNCATION else torch.cat(parts, axes.column_axis)

    return combine(join, *rollouts)


@torch.no_grad()
def averaged(results: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    means = torch.stack([value for result in results for value in result.values()]).view(len(results), -1).mean(0)
    return dict(zip(results[0], means.unbind(), strict=True))
