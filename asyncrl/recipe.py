"""How to build an env, in a form that can be sent to any process."""

from __future__ import annotations

from dataclasses import dataclass, field

from asyncrl.usercode.snapshot import Snapshot


@dataclass(frozen=True)
class EnvRecipe:
    """How to build an env. `payload` is pickled once, and opened only where envs live."""

    payload: bytes
    max_episode_steps: int | None
    info_keys: tuple[str, ...] = ()
    vector: bool = False
    render: bool = False
    #: The envs serve the user's own trainer, so what they normalise is the user's business.
    own_trainer: bool = False
    code: Snapshot = field(default_factory=Snapshot)
    #: Added to each `env_index`, so that runs side by side have distinct ones.
    first_index: int = 0
    info_sums: tuple[str, ...] = ()
