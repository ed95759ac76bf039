"""What the supervisor and its children say to each other. Reading it takes neither torch nor env code."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncrl.errors import Fault
from asyncrl.rollout.arena import ArenaPlan
from asyncrl.rollout.data import Shapes
from asyncrl.rollout.progress import Progress

#: An env's spaces as plain data. `envs.spaces.Spaces` interprets it.
Description = dict[str, Any]


@dataclass(frozen=True)
class Seeds:
    """A tree of random streams: no two paths share one, nor do neighbouring seeds."""

    seed: int
    path: tuple[int, ...] = ()

    def at(self, *keys: int) -> Seeds:
        return Seeds(self.seed, (*self.path, *keys))

    def __int__(self) -> int:
        return int(np.random.SeedSequence(self.seed, spawn_key=self.path).generate_state(1)[0] >> 1)


@dataclass(frozen=True)
class EnvRecipe:
    """How to build an env. `payload` is pickled once, and opened only where envs live."""

    payload: bytes
    max_episode_steps: int | None
    info_keys: tuple[str, ...] = ()
    vector: bool = False
    render: bool = False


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


@dataclass(frozen=True)
class Assignment:
    """A worker's part in the run. `model` is the pickled config for a local policy, or None for a central one."""

    envs: range
    spaces: Description
    arena: ArenaPlan
    model: bytes | None
    in_step: bool
    rules: EnvRules


@dataclass(frozen=True)
class Collected:
    """How a call to fill a slot ended. Coroutine envs fail one by one, so their worker reports it early.

    `stuck` needs the whole worker replaced, and `fatal` ends the run.
    """

    full: bool = True
    warnings: list[Fault] = field(default_factory=list)
    recovered: list[Fault] = field(default_factory=list)
    stuck: Fault | None = None
    fatal: Fault | None = None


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


@dataclass(frozen=True)
class Episode:
    total_reward: float
    length: int
    capped: bool


@dataclass(frozen=True)
class Findings:
    """What random play showed of an env. `seeding` is "repeats", "global" (only with the global seeds) or "differs"."""

    spaces: dict[str, str]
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
