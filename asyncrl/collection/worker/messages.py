"""What the supervisor says to a worker."""

from dataclasses import dataclass

from asyncrl.rollout.arena import ArenaPlan


@dataclass(frozen=True)
class Assignment:
    """How a worker collects: by the run's plan, and with a policy of its own unless inference is `central`."""

    arena: ArenaPlan
    model: bytes
    lockstep: bool
    lineup: bytes | None
    central: bool
