"""What the supervisor says to a worker."""

from __future__ import annotations

from dataclasses import dataclass

from asyncrl.rollout.arena import ArenaPlan


@dataclass(frozen=True)
class Assignment:
    """How a worker collects. `model` is the pickled config for a local policy, or None for the inference server."""

    arena: ArenaPlan
    model: bytes | None
    lockstep: bool
