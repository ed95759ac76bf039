"""Pure estimators over time-major tensors."""

import torch
from torch import Tensor


def discounted_sums(x: Tensor, decay: Tensor) -> Tensor:
    """y[t] = x[t] + decay[t] * y[t + 1], with y[T] = 0. All are [T, B].

    Each round doubles how far ahead a row has summed, so this takes log2(T) rounds and not T.
    """
    y, reach = x, 1
    while reach < len(y):
        y = torch.cat([torch.addcmul(y[:-reach], decay[: len(y) - reach], y[reach:]), y[-reach:]])
        decay = decay[:-reach] * decay[reach:]
        reach *= 2
    return y


def generalized_advantages(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """GAE (Schulman et al., 2016). All are [T, B].

        delta[t] = r[t] + gamma * (1 - terminated[t]) * next_values[t] - values[t]
        A[t]     = delta[t] + gamma * lambda * (1 - terminated[t]) * (1 - truncated[t]) * A[t + 1]

    `next_values[t]` is the value of the observation that truly followed step t. A truncation therefore bootstraps
    from the episode's final observation, and both kinds of ending cut the trace.
    """
    deltas = rewards + gamma * next_values * ~terminated - values
    return discounted_sums(deltas, gamma * gae_lambda * (~(terminated | truncated)).to(deltas.dtype))


def v_trace(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    ratios: Tensor,
    gamma: float,
    rho_clip: float,
    c_clip: float,
    trace_lambda: float,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al., 2018): the value targets v and the policy-gradient advantages. All are [T, B].

        rho[t] = min(rho_clip, ratio[t]),  c[t] = lambda * min(c_clip, ratio[t])
        v[t]   = V[t] + rho[t] * delta[t] + gamma * c[t] * (v[t + 1] - V[t + 1])
        A[t]   = rho[t] * (r[t] + gamma * v[t + 1] - V[t])

    `ratios` are pi / mu. Episode ends are treated as in `generalized_advantages`.
    """
    deltas = rewards + gamma * next_values * ~terminated - values
    rhos, discounts = ratios.clamp(max=rho_clip), gamma * (~(terminated | truncated)).to(deltas.dtype)
    gains = discounted_sums(rhos * deltas, discounts * trace_lambda * ratios.clamp(max=c_clip))
    next_gains = torch.cat([gains[1:], torch.zeros_like(gains[:1])])
    return values + gains, rhos * (deltas + discounts * next_gains)
