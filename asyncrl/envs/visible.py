"""The part of an observation that the actor sees: all but the keys under `model.critic_only`."""

from collections.abc import Sequence

from asyncrl.envs.spaces import Description, Spaces
from asyncrl.errors import ConfigError
from asyncrl.references import suggest


class Visible:
    """`spaces` are the actor's. A key that the observation lacks is passed over; `require_keys` refuses it."""

    def __init__(self, whole: Spaces, critic_only: Sequence[str]) -> None:
        self.spaces = whole
        if critic_only:
            observation = _without(whole.observation.description, set(critic_only), "")
            self.spaces = Spaces({**whole.description, "observation": observation or {"kind": "Dict", "items": []}})
        paths = {leaf.path for leaf in self.spaces.observation.leaves}
        leaves = whole.observation.leaves
        #: The places among all the leaves of those that are seen, and of the others.
        self.seen = [i for i, leaf in enumerate(leaves) if leaf.path in paths]
        self.hidden = [i for i, leaf in enumerate(leaves) if leaf.path not in paths]
        self._picked = self.seen + [len(leaves)] * bool(whole.mask)

    def pick[T](self, rows: list[T]) -> list[T]:
        """The actor's arrays, from one for each leaf and then any mask."""
        return [rows[i] for i in self._picked] if self.hidden else rows


def require_keys(whole: Spaces, critic_only: Sequence[str]) -> None:
    if not (keys := _keys(whole.observation.description, "")):
        kind = whole.observation.description["kind"]
        raise ConfigError(f"model.critic_only names keys of a Dict observation, and this env's is a {kind}.")
    for key in critic_only:
        if key not in keys:
            hint = suggest(key, keys) or f" It has {', '.join(keys)}."
            raise ConfigError(f"model.critic_only: the observation has no key {key!r}.{hint}")
        if key == "action_mask" and whole.mask == "observation":
            raise ConfigError("model.critic_only: acting needs 'action_mask', so it cannot be the critic's alone.")
    if not Visible(whole, critic_only).seen:
        raise ConfigError("model.critic_only names every key of the observation, which leaves the actor nothing.")


def _keys(node: Description, prefix: str) -> list[str]:
    """Dotted, for Dicts inside Dicts."""
    items = node["items"] if node["kind"] == "Dict" else []
    return [name for key, child in items for name in (f"{prefix}{key}", *_keys(child, f"{prefix}{key}."))]


def _without(node: Description, keys: set[str], prefix: str) -> Description | None:
    """None for a Dict with nothing left in it."""
    if node["kind"] != "Dict":
        return node
    items = [
        [key, kept]
        for key, child in node["items"]
        if f"{prefix}{key}" not in keys and (kept := _without(child, keys, f"{prefix}{key}."))
    ]
    return {**node, "items": items} if items else None
