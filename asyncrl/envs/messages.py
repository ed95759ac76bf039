"""What the supervisor and a process that holds envs say to each other."""

from __future__ import annotations

from dataclasses import dataclass

from asyncrl.envs.spaces import Description


@dataclass(frozen=True)
class EnvReport:
    spaces: Description
    coroutine: bool


@dataclass(frozen=True)
class StepTiming:
    """The median time of one step, and how much of it is computing."""

    wall_s: float
    cpu_s: float


@dataclass(frozen=True)
class EnvRules:
    """The deadlines and restart budget that a worker applies to each of its coroutine envs."""

    start_timeout_s: float
    reset_timeout_s: float
    step_timeout_s: float
    max_restarts: int
    restart_window_s: float
    restart_backoff_s: float
