"""Reward normalisation."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from asyncrl.algorithms.estimators import discounted_sums
from asyncrl.models.normalizer import RunningMoments
from asyncrl.rollout import Rollout


class RewardScaler(nn.Module):
    """Divides rewards by the running spread of the discounted return so far in each episode.

    Where rewards are rare the spread is tiny, so the divisor is at least a tenth of the largest reward. Clipping
    instead would make a small prize and a large one look alike.
    """

    largest: Tensor

    def __init__(self, gamma: float, enabled: bool = True) -> None:
        super().__init__()
        self.moments = RunningMoments(1)
        self.register_buffer("largest", torch.zeros(()))
        self._gamma, self._enabled = gamma, enabled
        #: By env: its incarnation and the return of its unfinished episode. A rebuilt env starts from 0.
        self._carried: dict[int, tuple[int, float]] = {}

    def observe(self, rollout: Rollout[Tensor]) -> None:
        """Take a batch into the statistics. The batch keeps its raw rewards, which a memory may be fed."""
        if self._enabled:
            self.moments.update(self.running_returns(rollout).view(-1, 1))
            self.largest.clamp_(min=rollout.rewards.abs().max())

    def forward(self, rewards: Tensor) -> Tensor:
        if not self._enabled:
            return rewards
        # Where every return so far is the same, there is no spread, and their size is the only scale to go by.
        spread = (self.moments.variance + 1e-4 * self.moments.mean.square() + 1e-16).sqrt()
        return rewards / torch.maximum(spread, self.largest / 10)

    def running_returns(self, rollout: Rollout[Tensor]) -> Tensor:
        """G[t] = r[t] + gamma * G[t - 1] within an episode, continued from the stream's last column. [T, B]"""
        goes_on = ~(rollout.terminated | rollout.truncated)
        decay = self._gamma * torch.cat([torch.ones_like(goes_on[:1]), goes_on[:-1]]).float()
        returns = discounted_sums(rollout.rewards.flip(0), decay.flip(0)).flip(0)
        reach = decay.cumprod(0)
        # One by one, because a batch may hold two successive columns of one env.
        ends = zip((returns[-1] * goes_on[-1]).tolist(), (reach[-1] * goes_on[-1]).tolist(), strict=True)
        carried = []
        for env, incarnation, (own, kept) in zip(
            rollout.envs.tolist(), rollout.incarnations.tolist(), ends, strict=True
        ):
            known, before = self._carried.get(env, (None, 0.0))
            carried.append(before if known == incarnation else 0.0)
            self._carried[env] = (incarnation, own + kept * carried[-1])
        return returns + reach * returns.new_tensor(carried)
