"""Learning rules. Each consumes rollouts and knows nothing of processes."""

from asyncrl.algorithms.base import Algorithm
from asyncrl.algorithms.ppo import PPO

ALGORITHMS: dict[str, type[Algorithm]] = {"ppo": PPO}

__all__ = ["ALGORITHMS", "Algorithm"]
