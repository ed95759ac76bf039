"""What the supervisor and a worker say to each other."""

from __future__ import annotations

from dataclasses import dataclass, field

from asyncrl.envs.messages import EnvRules
from asyncrl.envs.spaces import Description
from asyncrl.errors import Fault
from asyncrl.rollout.arena import ArenaPlan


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
