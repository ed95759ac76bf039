"""What the learner is told and what it answers. Reading it takes no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from asyncrl.errors import Fault
from asyncrl.learner.progress import Progress
from asyncrl.rollout.data import Shapes

#: Why a checkpoint is written. A requested one is never pruned, and a candidate is for an evaluation.
Purpose = Literal["periodic", "requested", "candidate", "closing"]


@dataclass(frozen=True)
class SaveTerms:
    """All that the learner needs to write a checkpoint by itself. `meta` is the supervisor's part of its record."""

    run_dir: Path
    keep: int
    meta: dict[str, Any]


@dataclass(frozen=True)
class Prepared:
    """The learner's answer to the spaces: `settings` are the algorithm's, with every `auto` resolved."""

    settings: dict[str, Any]
    shapes: Shapes
    device: str
    model: str
    parameters: int
    progress: Progress
    #: With several agents: who plays which, in words.
    agents: str | None = None


@dataclass(frozen=True)
class Updated:
    """There are no `metrics` if the algorithm only stored the batch."""

    progress: Progress
    version: int
    metrics: dict[str, float]
    fault: Fault | None = None
    news: list[str] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)


@dataclass(frozen=True)
class ReplayRestored:
    """`policy` is None with a single agent."""

    policy: str | None
    steps: int

    @property
    def message(self) -> str:
        return f"The replay{f' of policy {self.policy}' if self.policy else ''} was restored with {self.steps:,} steps."
