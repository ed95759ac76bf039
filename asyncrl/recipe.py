"""How to build an env, in a form that can be sent to any process."""

from dataclasses import dataclass, field, replace
from typing import Any

from asyncrl.usercode.snapshot import Snapshot

#: Goes up whenever the same settings come to mean another task or other observations. A stored run keeps its own.
#: Edition 1 has Atari with no protocol for lives and rewards, and text as 32 words in lower case.
EDITION = 2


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
    edition: int = EDITION
    #: The payload with `${env:NAME}` unexpanded, for storing. None if it has neither those nor a secret.
    unexpanded: bytes | None = None

    def as_stored(self, meta: dict[str, Any]) -> EnvRecipe:
        """The recipe for going on from the checkpoint that has this `meta`."""
        return replace(self, edition=meta["spaces"].get("edition", 1))
