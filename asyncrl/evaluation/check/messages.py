"""What the checking process answers."""

from dataclasses import dataclass
from typing import Any

from asyncrl.envs.messages import StepTiming


@dataclass(frozen=True)
class Findings:
    """What random play showed of an env. `seeding` is "repeats", "global" (only with the global seeds) or "differs"."""

    spaces: dict[str, str]
    bounded_actions: bool
    coroutine: bool
    seeding: str
    steps: int
    episodes: int
    return_mean: float | None
    length_mean: float | None
    has_time_limit: bool
    constant_reward: float | None
    outside_bounds: list[str]
    timing: StepTiming
    slowest_step_s: float
    reset_s: float
    slowest_reset_s: float
    start_s: float
    memory_mb: float
    memory_growth_mb: float
    #: The description of an env with several agents.
    agents: dict[str, Any] | None = None
