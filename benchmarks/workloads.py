"""The speed workloads. Both trainers get the same env, networks, batch, epochs and minibatch."""

from __future__ import annotations

from dataclasses import dataclass

import gymnasium

from asyncrl import references


@dataclass(frozen=True)
class Workload:
    env: str
    envs: int
    rollout_steps: int
    epochs: int
    minibatch_size: int

    def make(self) -> gymnasium.Env:
        return references.load(self.env)() if ":" in self.env else gymnasium.make(self.env)


WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 64, 64, 4, 1024),
    "halfcheetah": Workload("HalfCheetah-v5", 16, 256, 4, 512),
    "halfcheetah-small": Workload("HalfCheetah-v5", 8, 256, 10, 64),
    "slow": Workload("benchmarks.envs:SlowCartPole", 32, 64, 4, 512),
}


def steady_rate(marks: list[tuple[float, int]]) -> float:
    """Steps per second from (time, steps) after each update, leaving out the first fifth as warm-up."""
    (start, before), (end, after) = marks[max(1, len(marks) // 5)], marks[-1]
    return (after - before) / (end - start)
