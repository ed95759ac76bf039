"""Telling a stray value from a size that recurs, so that no single value dominates what is learned."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

LARGEST = torch.finfo(torch.float32).max
#: In usual sizes: up to the first, a value is ordinary. Beyond the second, it is an outlier.
ORDINARY, WILD = 3, 100
#: An outlier of this many usual sizes is reported at once, and a smaller one if it has not recurred in time.
_SURELY_WILD = 5000
#: A size recurs when it has come this many times more than once in each period of steps.
_REPEATS, _PERIOD = 7, 10_000
#: The size that then becomes usual is one that this many of the values reached. This many envs make a burst.
_WITNESSES = 4


@dataclass(frozen=True)
class Outlier:
    env: int
    element: int
    value: float
    size: float
    #: The guard's clock at its step.
    time: int


class Guard(nn.Module):
    """Knows the usual size of each element of a field, and raises it when a larger size recurs.

    Each element has a leaky bucket. An env that exceeds the ordinary size in a batch adds one period to it, and every
    step drains it by one. Many envs at once are a burst, which could be one glitch and so adds just one period. But
    a second burst also shows that the size recurs, as when long episodes all end together.
    """

    usual: Tensor
    empty_at: Tensor
    burst_until: Tensor
    largest: Tensor

    def __init__(self, field: str, size: int) -> None:
        super().__init__()
        self.field = field
        self.register_buffer("usual", torch.zeros(size))
        #: Steps seen by this process. The evidence that is timed by it is not saved, which keeps updates cheap.
        self.clock = 0
        self.register_buffer("empty_at", torch.zeros(size, dtype=torch.int64), persistent=False)
        self.register_buffer("burst_until", torch.zeros(size, dtype=torch.int64), persistent=False)
        self.register_buffer("largest", torch.zeros(_WITNESSES, size), persistent=False)
        self._suspect: Outlier | None = None
        self._report_at, self._reported = 0, False

    def count(self, sizes: Tensor, limit: Tensor) -> None:
        """Take in a batch with `sizes` [T, B, D], of which some exceed `limit` [D]."""
        period = max(_PERIOD, 4 * sizes[..., 0].numel())  # or long batches would drain faster than they fill
        by_env = sizes.amax(0).clamp(max=LARGEST).float()
        excess = by_env * (by_env > limit)
        envs = (excess > 0).sum(0)
        burst, after_burst = envs >= _WITNESSES, self.burst_until > self.clock
        earlier = self.largest * (after_burst | (self.empty_at > self.clock))
        self.empty_at.clamp_(min=self.clock).add_(envs.masked_fill(burst, 1) * period)
        self.burst_until.clamp_(min=(self.clock + envs * period) * burst)
        self.largest.copy_(torch.cat([earlier, excess]).topk(_WITNESSES, 0).values)
        # The last two terms keep a single burst from deciding the size.
        repeated = self.largest[-1].minimum(earlier[0]).minimum(excess.amax(0))
        recurs = (repeated > 0) & ((burst & after_burst) | (self.empty_at - self.clock > _REPEATS * period))
        self.usual.clamp_(min=repeated * recurs)
        self.empty_at.mul_(~recurs)
        self.burst_until.mul_(~recurs)

    def locate(self, values: Tensor, sizes: Tensor, envs: Tensor, scores: Tensor) -> Outlier:
        """The value with the greatest score. `values` is [T, B, N, D], and `sizes` and `scores` are [T, B, D]."""
        step, element = divmod(int(scores.argmax()), scores.shape[2])
        t, b = divmod(step, scores.shape[1])
        value = max(values[t, b, :, element].tolist(), key=abs)
        return Outlier(int(envs[b]), element, value, float(sizes[t, b, element]), self.clock + step)

    def look_for_outlier(self, values: Tensor, sizes: Tensor, envs: Tensor, limit: Tensor) -> None:
        """An element that has never varied has no size to go by, and so no outliers."""
        times = torch.where(limit > 0, sizes / limit * ORDINARY, 0)
        if (most := float(times.max())) > WILD:
            self.suspect(self.locate(values, sizes, envs, times), most)

    def suspect(self, outlier: Outlier, times: float) -> None:
        if not self._reported and (self._suspect is None or outlier.size > self._suspect.size):
            self._suspect = outlier
            self._report_at = 0 if times >= _SURELY_WILD else outlier.time + _PERIOD

    def take_outlier(self) -> Outlier | None:
        """The one outlier that the user should hear of, when its time has come."""
        outlier = self._suspect
        if outlier is None or self.clock < self._report_at:
            return None
        self._suspect = None
        self._reported = outlier.size > WILD * float(self.usual[outlier.element])
        return outlier if self._reported else None


class Clipper(Guard):
    """For values that are used as they are. It clips their outliers, by one usual size for the whole field."""

    bound: Tensor
    confirmed: Tensor

    def __init__(self, field: str) -> None:
        super().__init__(field, 1)
        self.register_buffer("bound", torch.tensor(LARGEST))
        #: False while the usual size rests on one value or none.
        self.register_buffer("confirmed", torch.zeros((), dtype=torch.bool))
        self._first: Outlier | None = None

    def forward(self, x: Tensor) -> Tensor:
        return x.float().clamp(-self.bound, self.bound)

    def prime(self, values: Tensor, envs: Tensor) -> None:
        """Take the usual size from the first values that are not 0. values: [T, B, N, 1]"""
        if not self.usual:
            self._estimate(values, envs)

    def _estimate(self, values: Tensor, envs: Tensor) -> None:
        sizes = values.float().abs().amax(2)
        if not len(found := sizes[sizes > 0]):
            return
        size, before = float(typical_size(found)), float(self.usual)
        if not before:
            self._first = self.locate(values, sizes, envs, sizes)
        elif before > WILD * size and self._first:
            self.suspect(self._first, before / size)
        self.usual.fill_(min(size, before or size))
        self.confirmed.fill_(len(found) > 1 or before > 0)
        self._set_bound()

    def observe(self, values: Tensor, envs: Tensor) -> bool:
        """Take in a batch [T, B, N, 1], and return whether all of it is ordinary."""
        known = float(self.usual)
        ordinary = largest_size(values) <= ORDINARY * known
        if not self.confirmed:
            self._estimate(values, envs)
            ordinary = ordinary and known == float(self.usual)
        if not ordinary:
            sizes, limit = values.float().abs().amax(2), ORDINARY * self.usual
            self.look_for_outlier(values, sizes, envs, limit)
            self.count(sizes, limit)
            self._set_bound()
        self.clock += values.shape[0] * values.shape[1]
        return ordinary

    def _set_bound(self) -> None:
        self.bound.fill_(min(WILD * float(self.usual), LARGEST))


def largest_size(values: Tensor) -> float:
    least, most = values.aminmax()
    return max(-float(least), float(most))


def typical_size(sizes: Tensor) -> Tensor:
    """A size that a sixteenth of the rows reach, and two at least, so that stray ones do not count."""
    return sizes.topk(min(len(sizes), 2 + len(sizes) // 16), 0).values[-1]
