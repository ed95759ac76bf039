"""Working on a small part of a Box of actions, where the whole of it is too coarse."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.envs.actions import box_mapping
from asyncrl.envs.spaces import Spaces
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array

#: In the env's units: half the width of the narrowest Box that is searched, and the least radius of a zoom.
_WIDE, _LEAST_RADIUS = 5.0, 1.0
#: Reward is explained by the size of the action when their ranks correlate this strongly, over enough steps.
_CORRELATION, _LEAST_STEPS = -0.8, 32
_SHRINK = 3
_MOST_BATCHES = 32
#: With less noise than this, one step of the optimiser would move the mean by many standard deviations.
LEAST_LOG_STD = -2.0


class Zoom(nn.Module):
    """Raw action = centre + gain * what the network means. That is unbounded, so the whole Box stays in reach.

    Bounds such as -1000 to 1000 may be the true range of a task, or just generous. Exploration starts on the whole
    range. If the first batches show that the reward is almost wholly a penalty on the action's size, the gain is
    lowered until that is no longer so.
    """

    centre: Tensor
    gain: Tensor
    batches_left: Tensor

    def __init__(self, spaces: Spaces, gain: float) -> None:
        super().__init__()
        self._half, middle = _ranges(spaces)
        self._wide = self._half >= _WIDE
        #: The raw action that comes nearest to 0 in the env's units.
        self._rest = np.where(self._wide, -middle / np.maximum(self._half, _WIDE), 0).clip(-1, 1)
        self.register_buffer("centre", torch.zeros(spaces.continuous))
        self.register_buffer("gain", torch.full((spaces.continuous,), gain))
        self.register_buffer("batches_left", torch.tensor(_MOST_BATCHES))

    def relative(self, raw: Tensor) -> Tensor:
        """Raw continuous actions, in the network's terms."""
        return (raw - self.centre) / self.gain

    def search(self, rollout: Rollout[Tensor]) -> float | None:
        """Zoom in if this batch was drawn too widely to learn from, and return the new radius in the env's units.

        The search ends for good with the first batch that is fit, so it never changes a policy that has learned.
        """
        if not self.batches_left or not self._wide.any():
            return None
        raw = rollout.actions.flatten(0, 1)[:, -len(self._half) :].cpu().numpy().clip(-1, 1)
        sizes = np.sqrt(np.square((raw - self._rest) * self._half)[:, self._wide].mean(1))
        if (radius := _fitting_radius(sizes, rollout.rewards.flatten().cpu().numpy())) is None:
            self.batches_left.zero_()
            return None
        gain = np.minimum(self.gain.cpu().numpy(), radius / np.where(self._wide, self._half, radius))
        self.gain.copy_(torch.tensor(gain, dtype=torch.float32))
        self.centre.copy_(torch.tensor(self._rest.clip(gain - 1, 1 - gain), dtype=torch.float32))
        self.batches_left -= 1
        return float((gain * self._half)[self._wide].max())


def zoom_for(spaces: Spaces, initial_log_std: float = 0.0) -> Zoom | None:
    """None for a narrow Box with ordinary noise, which then costs nothing."""
    if not spaces.continuous or (initial_log_std >= LEAST_LOG_STD and _ranges(spaces)[0].max() < _WIDE):
        return None
    return Zoom(spaces, math.exp(min(0.0, initial_log_std - LEAST_LOG_STD)))


def _ranges(spaces: Spaces) -> tuple[Array, Array]:
    """Half the width, and the middle, of each continuous action."""
    mappings = [box_mapping(leaf) for leaf in spaces.action.leaves if leaf.kind == "Box"]
    _, _, half, middle = (np.concatenate(parts).astype(np.float64) for parts in zip(*mappings, strict=True))
    return half, middle


def _fitting_radius(sizes: Array, rewards: Array) -> float | None:
    """Look at ever smaller actions, for as long as their size explains the reward. None if it never does."""
    radius = None
    while len(sizes) >= _LEAST_STEPS:
        spread = math.sqrt(np.square(sizes).mean())
        if spread < 2 * _LEAST_RADIUS or _rank_correlation(sizes, rewards) > _CORRELATION:
            break
        radius = max(spread / _SHRINK, _LEAST_RADIUS)
        inside = sizes <= radius
        sizes, rewards = sizes[inside], rewards[inside]
    return radius


def _rank_correlation(x: Array, y: Array) -> float:
    ranks = [np.searchsorted(np.sort(values), values) for values in (x, y)]
    return float(np.asarray(np.corrcoef(ranks))[0, 1]) if all(rank.any() for rank in ranks) else 0.0
