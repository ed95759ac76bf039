"""What the learner answers. Reading it takes no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from asyncrl.errors import Fault
from asyncrl.learner.progress import Progress
from asyncrl.rollout.data import Shapes


@dataclass(frozen=True)
class Prepared:
    """The learner's answer to the spaces: `settings` are the algorithm's, with every `auto` resolved."""

    settings: dict[str, Any]
    shapes: Shapes
    device: str
    model: str
    parameters: int
    progress: Progress


@dataclass(frozen=True)
class Updated:
    """There are no `metrics` if the algorithm only stored the batch."""

    progress: Progress
    version: int
    metrics: dict[str, float]
    fault: Fault | None = None
    news: list[str] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
