"""Tensors that were saved in format 1, in today's terms. The policy stays exactly what it was."""

from collections.abc import Mapping

import torch
from torch import Tensor


def upgraded(saved: Mapping[str, Tensor], fresh: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`fresh` is the state of a newly built algorithm. It supplies what format 1 did not have."""
    tensors = dict(saved)
    if "scale_rewards.moments.variance" not in tensors:
        return tensors
    for name in saved:
        if name.endswith("moments.variance") and name not in fresh:
            tensors[name.removesuffix("variance") + "spread"] = tensors.pop(name).sqrt()
    del tensors["scale_rewards.moments.scale"]
    for name, tensor in fresh.items():
        if name.endswith(".zoom.gain"):
            tensors.setdefault(name, torch.ones_like(tensor))
        elif name.endswith(".zoom.batches_left"):
            tensors.setdefault(name, torch.zeros_like(tensor))
        elif name.endswith(".moments.origin") or {"guard", "zoom"} & set(name.split(".")):
            tensors.setdefault(name, tensor)
    return tensors
