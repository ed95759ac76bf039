"""Clipping stray rewards, and scaling all of them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.models.normalizer import RunningMoments
from asyncrl.models.outliers import LARGEST, Clipper, largest_size
from asyncrl.models.tensors import to_tensor
from asyncrl.models.values import VALUE_RANGE
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array

#: In usual sizes: the most that one reward counts for in the statistics.
_MOST_COUNTED = 10
#: The largest return so far is put at this share of the bins' range, which leaves room for a better policy.
_FILLED = 0.8


class RewardScaler(nn.Module):
    """Divides rewards by the running spread of the discounted return so far in each episode.

    Where rewards are rare the spread is tiny, so the divisor is at least a tenth of the largest reward. Clipping
    them all instead would make a small prize and a large one look alike.
    """

    largest: Tensor

    def __init__(self, gamma: float, enabled: bool = True) -> None:
        super().__init__()
        self.moments = RunningMoments(1)
        self.guard = Clipper("reward")
        self.register_buffer("largest", torch.zeros(()))
        self._gamma, self._enabled = gamma, enabled
        #: By env: its incarnation and the return of its unfinished episode. A rebuilt env starts from 0.
        self._carried: dict[int, tuple[int, float]] = {}

    def without_outliers(self, rollout: Rollout[Tensor]) -> Rollout[Tensor]:
        """The batch with its outliers clipped. That is done whether or not rewards are scaled."""
        guard = self.guard
        before = float(guard.usual)
        if guard.observe(rollout.rewards[..., None, None], rollout.envs):
            return rollout
        if before > _MOST_COUNTED * float(guard.usual):  # the statistics rest on a first reward that was a stray one
            self.moments.count.zero_()
            self.moments.mean.zero_()
            self.largest.zero_()
            self._carried.clear()
        return replace(rollout, rewards=guard.forward(rollout.rewards))

    def observe(self, rollout: Rollout[Tensor]) -> None:
        """Take a batch into the statistics. The batch keeps its unscaled rewards, which a memory may be fed."""
        if not self._enabled:
            return
        largest, most = largest_size(rollout.rewards), _MOST_COUNTED * float(self.guard.usual)
        if 0 < most < largest:
            rollout, largest = replace(rollout, rewards=rollout.rewards.clamp(-most, most)), most
        returns = self.running_returns(rollout).clip(-LARGEST, LARGEST)
        self.moments.update(to_tensor(returns.reshape(-1, 1), self.largest.device))
        self.largest.clamp_(min=self._floor(largest, returns))

    def _floor(self, largest_reward: float, returns: Array) -> float:
        """Ten times the least divisor that suits this batch."""
        return largest_reward

    def _ends(self, rollout: Rollout[Tensor]) -> Tensor:
        return rollout.terminated | rollout.truncated

    def forward(self, rewards: Tensor) -> Tensor:
        if not self._enabled:
            return rewards
        # Where every return so far is the same, there is no spread, and their size is the only scale to go by.
        spread = torch.hypot(self.moments.spread, self.moments.mean / 100)
        return rewards / torch.maximum(spread, self.largest / 10).clamp(min=1e-36)

    def running_returns(self, rollout: Rollout[Tensor]) -> Array:
        """G[t] = r[t] + gamma * G[t - 1] within an episode, continued from the stream's last column. [T, B]

        It uses NumPy, which has float64 on every machine and takes half of torch's time at these sizes.
        """
        goes_on = ~self._ends(rollout).cpu().numpy()
        returns: Array = rollout.rewards.cpu().numpy().astype(np.float64)
        reach = np.full_like(returns, self._gamma)
        reach[1:] *= goes_on[:-1]
        # Each round doubles how far back a row has summed. `reach` is the discount over that span.
        for span in (1 << k for k in range((len(returns) - 1).bit_length())):
            returns[span:] += reach[span:] * returns[:-span]
            reach[span:] = reach[span:] * reach[:-span]
        # One by one, because a batch may hold two successive columns of one env.
        ends = zip((returns[-1] * goes_on[-1]).tolist(), (reach[-1] * goes_on[-1]).tolist(), strict=True)
        carried = []
        for env, incarnation, (own, kept) in zip(
            rollout.envs.tolist(), rollout.incarnations.tolist(), ends, strict=True
        ):
            known, before = self._carried.get(env, (None, 0.0))
            carried.append(before if known == incarnation else 0.0)
            self._carried[env] = (incarnation, own + kept * carried[-1])
        returns += reach * carried
        return returns


class BinFitter(RewardScaler):
    """For a critic with bins, which must hold every value. It always scales, by the largest return if need be."""

    def _floor(self, largest_reward: float, returns: Array) -> float:
        return min(10 * float(np.abs(returns).max()) / (_FILLED * VALUE_RANGE), LARGEST)

    def _ends(self, rollout: Rollout[Tensor]) -> Tensor:
        """A value looks beyond a time limit, and so can exceed the return of any episode."""
        return rollout.terminated
