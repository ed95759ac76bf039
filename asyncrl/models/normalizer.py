"""Running means and spreads, and observations standardised by them."""

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.envs.spaces import Leaf
from asyncrl.models.outliers import LARGEST, ORDINARY, WILD, Guard, typical_size
from asyncrl.models.tensors import widened

#: In spreads: the most that a network sees, and a distance from the mean that is always ordinary.
_CLIP = 10.0
_LEAST_SPREAD = 1e-36


class RunningMoments(nn.Module):
    """The mean and standard deviation of all rows so far, merged batch by batch (Chan, Golub and LeVeque, 1979).

    It keeps no variance, which float32 could not hold for very large or very small units.
    """

    count: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    def update(self, rows: Tensor) -> None:
        """rows: [N, size]"""
        self.merge(widened(rows) - self.mean)

    def merge(self, deviations: Tensor) -> None:
        """`update`, given the rows less the present mean."""
        rows = len(deviations)
        share = rows / int(self.count.add_(rows))
        shift = deviations.sum(0).mul_(share / rows)
        about_old_mean = widened(self.spread).square().lerp_(deviations.square().mean(0), share)
        self.spread.copy_(about_old_mean.addcmul_(shift, shift, value=-1).relu_().sqrt_())
        self.mean.add_(shift)


class Standardizer(RunningMoments):
    """Gives a network the same numbers whatever a field's unit and offset, and keeps stray values out of the moments.

    A field with more digits than float32 has its `origin` taken off first, and the moments are those of the rest.
    """

    origin: Tensor
    scale: Tensor

    def __init__(self, leaf: Leaf, size: int) -> None:
        super().__init__(size)
        self._whole = leaf.dtype.kind != "f"
        self._wide = not np.can_cast(leaf.dtype, np.float32)
        self._resolution = 0.0 if self._whole else float(np.finfo(leaf.dtype).eps)
        self._low, self._high = (float(leaf.low.min()), float(leaf.high.max())) if leaf.size else (0.0, 0.0)
        self.register_buffer("origin", torch.zeros(size, dtype=torch.int64 if self._whole else torch.float32))
        self.register_buffer("scale", torch.ones(size))
        self.guard = Guard(leaf.name, size)

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., size]"""
        return self._from_origin(x).sub(self.mean).mul_(self.scale).clamp_(-_CLIP, _CLIP)

    def prime(self, values: Tensor, envs: Tensor) -> None:
        """Before any batch is counted, take the moments of this one, around its median. values: [T, B, N, size]"""
        if self.count:
            return
        rows = values.flatten(0, 2)
        if self._wide:
            self.origin.copy_(rows.median(0).values)
        self.mean.copy_(self._from_origin(rows).median(0).values)
        deviations = self._deviations(values)
        self.guard.usual.copy_(typical_size(deviations.abs().amax(2).flatten(0, 1)).clamp(max=LARGEST))
        self.spread.zero_()
        self._merge_ordinary(deviations.where(deviations.abs() <= self._limit(), 0))
        self.count.zero_()

    def observe(self, values: Tensor, envs: Tensor) -> None:
        """Move the moments. values: [T, B, N, size]"""
        self.prime(values, envs)
        deviations, limit = self._deviations(values), self._limit()
        if (deviations.abs() > limit).any():
            sizes = deviations.abs().amax(2)
            self.guard.look_for_outlier(values, self._surprising(values, sizes, limit), envs, limit)
            self.guard.count(sizes, limit)
            deviations = deviations.where(deviations.abs() <= self._limit(), 0)
        self._merge_ordinary(deviations)
        self.guard.clock += values.shape[0] * values.shape[1]

    def _surprising(self, values: Tensor, sizes: Tensor, limit: Tensor) -> Tensor:
        """`sizes`, with 0 where a value is far out only because its element has stood still, as a lidar's ray may."""
        level = (self.mean + self.origin).abs()
        surprising = limit > WILD * self._resolution * level  # more than rounding has moved it
        if self._high - self._low <= WILD * float((level + self.guard.usual).max()):  # the bounds are not just generous
            surprising = surprising & ((values < self._low) | (values > self._high)).any(2)
        return sizes.where(surprising, 0)

    def _from_origin(self, x: Tensor) -> Tensor:
        if self._wide:
            x = (x.long() if self._whole else x) - self.origin
        return x.float()

    def _deviations(self, values: Tensor) -> Tensor:
        return widened(self._from_origin(values) - self.mean)

    def _limit(self) -> Tensor:
        """The greatest ordinary distance from the mean."""
        return torch.maximum(self.spread * _CLIP, self.guard.usual * ORDINARY).clamp_(max=LARGEST)

    def _merge_ordinary(self, deviations: Tensor) -> None:
        self.merge(deviations.flatten(0, 2))
        # Rounding in the last digit of a constant is not worth magnifying.
        rounding = (self.mean + self.origin).abs_().mul_(self._resolution).clamp_(min=_LEAST_SPREAD)
        torch.reciprocal(self.spread.maximum(rounding), out=self.scale)
