"""The distribution over raw actions: independent categorical choices, then independent Gaussians."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from asyncrl.envs.spaces import Spaces
from asyncrl.models.tensors import CPU
from asyncrl.models.zoom import LEAST_LOG_STD, zoom_for

#: Finite, so that a forbidden action's probability times its log is 0 and not NaN.
_FORBIDDEN = -1e9
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


@dataclass(slots=True)
class Distribution:
    """`logits` has one [N, choices, n] tensor for each run of choices of equal size; `mean` is [N, D] or None."""

    logits: list[Tensor]
    mean: Tensor | None
    log_std: Tensor | None

    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return log p(actions) [N] and the mean entropy, a scalar."""
        log_probs, entropies, start = [], [], 0
        for logits in self.logits:
            # With the rows innermost, a softmax over a few actions is vectorised.
            log_p, end = logits.permute(2, 1, 0).log_softmax(0), start + logits.shape[1]
            log_probs.append(log_p.gather(0, actions.T[None, start:end].long()).sum((0, 1)))
            entropies.append((log_p.exp() * log_p).sum() / -actions.shape[0])
            start = end
        if self.mean is not None and self.log_std is not None:
            errors = F.mse_loss(self.mean, actions[:, start:] if start else actions, reduction="none")
            precision = (self.log_std * -2).exp()
            distance = errors.mv(precision) if precision.ndim == 1 else (errors * precision).sum(1)
            at_mean = torch.rsub(self.log_std.sum(-1), -self.mean.shape[1] * _LOG_SQRT_2PI)
            log_probs.append(torch.sub(at_mean, distance, alpha=0.5))
            entropies.append(self.mean.shape[1] / 2 - at_mean.mean())
        return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])

    def kl_to(self, other: Distribution) -> Tensor:
        """The mean over rows of KL(self || other)."""
        parts = []
        for ours, theirs in zip(self.logits, other.logits, strict=True):
            log_p, log_q = ours.log_softmax(2), theirs.log_softmax(2)
            parts.append((log_p.exp() * (log_p - log_q)).sum((1, 2)))
        if self.mean is not None and self.log_std is not None and other.mean is not None and other.log_std is not None:
            spread = (2 * self.log_std).exp() + (self.mean - other.mean).square()
            parts.append((other.log_std - self.log_std + 0.5 * spread * (-2 * other.log_std).exp() - 0.5).sum(1))
        return sum(parts[1:], parts[0]).mean()

    def sample(self, noise: Tensor | None) -> Tensor:
        """Raw actions [N, A], given a row of `ActionHead.noise` for each. With no noise, the most likely."""
        parts, start = [], 0
        for logits in self.logits:
            if noise is not None:
                end = start + logits.shape[1] * logits.shape[2]
                logits, start = logits + noise[:, start:end].view(logits.shape), end
            parts.append(logits.argmax(2).float())
        if self.mean is not None and self.log_std is not None:
            if noise is None:
                parts.append(self.mean)
            else:
                parts.append(torch.addcmul(self.mean, self.log_std.exp(), noise[:, start:] if start else noise))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def choice_probabilities(self) -> Tensor:
        """[N, sum of the choices]"""
        return torch.cat([logits.softmax(2).flatten(1) for logits in self.logits], 1)

    def pack(self) -> Tensor:
        """[N, P], as rollouts store it."""
        parts = [logits.flatten(1) for logits in self.logits]
        if self.mean is not None and self.log_std is not None:
            parts += [self.mean, self.log_std.expand_as(self.mean)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class ActionHead(nn.Module):
    """Reads a network's output as a distribution over the action space."""

    def __init__(self, spaces: Spaces, initial_log_std: float) -> None:
        super().__init__()
        self._choices, self._logits, self._continuous = spaces.choices, sum(spaces.choices), spaces.continuous
        self._runs: list[list[int]] = []
        for n in spaces.choices:
            if self._runs and self._runs[-1][1] == n:
                self._runs[-1][0] += 1
            else:
                self._runs.append([1, n])
        self.zoom = zoom_for(spaces, initial_log_std)
        log_std = torch.full((self._continuous,), max(initial_log_std, LEAST_LOG_STD))  # the zoom supplies the rest
        self.log_std = nn.Parameter(log_std) if self._continuous else None
        self.input_size = self._logits + self._continuous
        self.packed_size = self._logits + 2 * self._continuous

    def forward(self, output: Tensor, mask: Tensor | None) -> Distribution:
        if not self._logits:
            return Distribution([], *self._gaussian(output))
        logits, mean = output.split([self._logits, self._continuous], 1) if self._continuous else (output, None)
        if mask is not None:
            logits = torch.where(mask, logits, _FORBIDDEN)
        return Distribution(self._split(logits), *self._gaussian(mean))

    def unpack(self, packed: Tensor) -> Distribution:
        logits, mean, log_std = packed.split([self._logits, self._continuous, self._continuous], 1)
        return Distribution(self._split(logits), *((mean, log_std) if self._continuous else (None, None)))

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        """Gumbel noise for the logits and normal noise for the means, on the CPU."""
        gumbel = -torch.empty(rows, self._logits, device=CPU).exponential_(generator=generator).clamp_(min=1e-20).log_()
        return torch.cat([gumbel, torch.randn(rows, self._continuous, generator=generator, device=CPU)], 1)

    def encode(self, actions: Tensor) -> Tensor:
        """Raw actions [..., A] as a network's input [..., input_size]."""
        # `F.one_hot` reads its input's range back, which a recorded step must not do.
        blanks = (actions.new_zeros(*actions.shape[:-1], n) for n in self._choices)
        picks = [blank.scatter(-1, actions[..., i, None].long(), 1.0) for i, blank in enumerate(blanks)]
        numbers = actions[..., len(picks) :].clamp(-1, 1)
        return torch.cat([*picks, self.zoom.relative(numbers) if self.zoom else numbers], -1)

    def _gaussian(self, mean: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        zoom, log_std = self.zoom, self.log_std
        if zoom is None or mean is None or log_std is None:
            return mean, log_std
        return torch.addcmul(zoom.centre, zoom.gain, mean), log_std + zoom.gain.log()

    def _split(self, logits: Tensor) -> list[Tensor]:
        if len(self._runs) <= 1:
            return [torch.unflatten(logits, 1, run) for run in self._runs]
        parts = logits.split([count * n for count, n in self._runs], 1)
        return [part.unflatten(1, run) for part, run in zip(parts, self._runs, strict=True)]
