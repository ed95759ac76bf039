"""Pure estimators over time-major tensors."""

from __future__ import annotations

from torch import Tensor


def discounted_sums(x: Tensor, decay: Tensor) -> Tensor:
    """y[t] = x[t] + decay[t] * y[t + 1], with y[T] = 0. All are [T, B].

    Each round doubles how far ahead a row has summed, so this takes log2(T) rounds and not T.
    """
    y, decay, reach = x.clone(), decay.clone(), 1
    while reach < len(y):
        y[:-reach] += decay[:-reach] * y[reach:]
        decay[:-reach] = decay[:-reach] * decay[reach:]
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
