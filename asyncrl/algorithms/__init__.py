"""Learning rules. Each consumes rollouts and knows nothing of processes."""

from asyncrl.algorithms.base import Algorithm, algorithm_for

__all__ = ["Algorithm", "algorithm_for"]
