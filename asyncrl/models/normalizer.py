"""Running means and variances."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class RunningMoments(nn.Module):
    """The moments of all rows seen so far, merged batch by batch (Chan, Golub and LeVeque, 1979)."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("scale", torch.ones(size))

    def update(self, rows: Tensor) -> None:
        """rows: [N, size]"""
        mean = rows.mean(0)
        variance = (rows - mean).square_().mean(0)
        self.count += len(rows)
        share, shift = len(rows) / self.count, mean - self.mean
        self.mean.lerp_(mean, share)
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift * shift)
        self.scale.copy_((self.variance + 1e-8).rsqrt())

    def standardize(self, rows: Tensor) -> Tensor:
        return rows.sub(self.mean).mul_(self.scale).clamp_(-10.0, 10.0)
