"""What the evaluator answers."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Episode:
    total_reward: float
    length: int
    capped: bool
    #: As `InfoReader` gives them.
    infos: list[float]
