"""Learning rules. Each consumes rollouts and knows nothing of processes."""

from asyncrl.algorithms.base import Algorithm, Metrics, load_algorithm

__all__ = ["Algorithm", "Metrics", "load_algorithm"]
