"""How the critic of `dqn` or `sac` gives a value: as one number, or as a distribution over bins."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asyncrl.config.schema import ModelConfig

#: The bins span this far to either side of 0, in scaled rewards.
VALUE_RANGE = 5.0
_BINS = 101


class PlainValues(nn.Module):
    """A critic's outputs are [..., size], and so are its targets."""

    size = 1

    def __init__(self, huber: bool) -> None:
        super().__init__()
        self._huber = huber

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def lower(self, twins: Tensor) -> Tensor:
        """Of two critics' outputs [2, N, size], those with the lower mean in each row."""
        return twins.amin(0)

    def shifted(self, outputs: Tensor, advantages: Tensor) -> Tensor:
        """Outputs [N, size] whose mean rises with `advantages` [N]."""
        return outputs + advantages[:, None]

    def target(self, following: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        """`returns + discounts * value`, given the outputs [N, size] for what followed."""
        return torch.addcmul(returns[:, None], discounts[:, None], following)

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        """[..., N]"""
        each = F.huber_loss(outputs, target, reduction="none") if self._huber else (outputs - target).square()
        return each.squeeze(-1)

    def errors(self, outputs: Tensor, target: Tensor) -> Tensor:
        return (outputs - target).squeeze(-1)


class BinnedValues(PlainValues):
    """The categorical critic of Bellemare et al. (2017). Outputs are logits, and targets are probabilities.

    Its gradient is bounded however wrong a value is, which keeps many steps on little data stable.
    """

    size = _BINS
    bins: Tensor

    def __init__(self) -> None:
        super().__init__(huber=False)
        self.register_buffer("bins", torch.linspace(-VALUE_RANGE, VALUE_RANGE, _BINS), persistent=False)

    def mean(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.bins).sum(-1)

    def lower(self, twins: Tensor) -> Tensor:
        first, second = self.mean(twins)[..., None]
        return torch.where(first < second, twins[0], twins[1])

    def shifted(self, outputs: Tensor, advantages: Tensor) -> Tensor:
        """Tilts the distribution. One number for each action is then enough, however many actions there are, and the
        loss is least where the mean equals the target's."""
        return torch.addcmul(outputs, advantages[:, None], self.bins)

    def target(self, following: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        """Each moved bin is shared between its two neighbours, which keeps the mean."""
        moved = super().target(self.bins, returns, discounts).clamp_(-VALUE_RANGE, VALUE_RANGE)
        place = moved.add_(VALUE_RANGE).mul_((_BINS - 1) / (2 * VALUE_RANGE))
        below = place.nan_to_num().long().clamp_(max=_BINS - 2)
        probabilities = following.softmax(1)
        upper = (place - below) * probabilities
        return torch.zeros_like(upper).scatter_add(1, below, probabilities - upper).scatter_add(1, below + 1, upper)

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        return -(outputs.log_softmax(-1) * target).sum(-1)

    def errors(self, outputs: Tensor, target: Tensor) -> Tensor:
        return ((outputs.softmax(-1) - target) * self.bins).sum(-1)


def values_for(config: ModelConfig, *, huber: bool) -> PlainValues:
    return BinnedValues() if config.network == "residual" else PlainValues(huber)
