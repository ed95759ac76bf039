"""What the evaluator answers."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Episode:
    total_reward: float
    length: int
    capped: bool
    #: As `InfoReader` gives them.
    infos: list[float]
    #: With several agents: their returns, and against an opponent 1 for a win, 0.5 for a draw or 0.
    by_agent: dict[str, float] | None = None
    score: float | None = None
    #: As `take_names` gives them.
    info_names: set[str] = field(default_factory=set)
