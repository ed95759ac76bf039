"""The goals in an observation, and what a worker records with each step so that a replay can swap them."""

from typing import Any

import numpy as np

from asyncrl.envs.spaces import Leaf, Spaces, Tree
from asyncrl.errors import ConfigError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
#: The goal that a step achieves is tried on this many steps of its episode, so four in five samples are relabelled.
RELABELS = 4
#: Those are the step itself and the ones before it, up to this many.
REACH = 256


class Goals:
    """`achieved` and `desired` are the goals' places among the leaves of the observation, part by part."""

    def __init__(self, spaces: Spaces) -> None:
        if problem := why_not_relabel(spaces):
            raise ConfigError(f"algo.relabel_goals is true, but {problem}. Set it to false.")
        leaves = spaces.observation.leaves
        self.achieved, self.desired = (_places(leaves, key) for key in (ACHIEVED, DESIRED))
        #: How the parts nest.
        self.tree = Tree(DESIRED, dict(spaces.observation.description["items"])[DESIRED])
        #: A step's row of `Rollout.hindsight`. Its achieved `goal` is tried on the steps that lie `back` steps
        #: behind the next, so 1 is the step itself and 0 is none. With that goal, they have these `rewards` and `ends`.
        self.row: np.dtype[Any] = np.dtype(
            [
                ("back", "int16", RELABELS),
                ("rewards", "float32", RELABELS),
                ("ends", "bool", RELABELS),
                ("goal", [(str(k), leaves[k].dtype, leaves[k].shape) for k in self.desired]),
            ]
        )


def has_goals(spaces: Spaces) -> bool:
    return all(_places(spaces.observation.leaves, key) for key in (ACHIEVED, DESIRED))


def why_not_relabel(spaces: Spaces) -> str | None:
    if not has_goals(spaces):
        return f"the observation is no Dict with the keys {ACHIEVED} and {DESIRED}"
    if not spaces.description.get("compute_reward"):
        return "the env has no compute_reward(achieved_goal, desired_goal, info)"
    leaves = spaces.observation.leaves
    achieved, desired = ([leaves[k] for k in _places(leaves, key)] for key in (ACHIEVED, DESIRED))
    if len(achieved) != len(desired) or not all(map(_can_stand_for, achieved, desired, strict=True)):
        found = (", ".join(leaf.summary(bounds=False) for leaf in parts) for parts in (achieved, desired))
        return "an achieved goal ({}) cannot take the place of a desired one ({})".format(*found)
    return None


def _places(leaves: list[Leaf], key: str) -> list[int]:
    return [k for k, leaf in enumerate(leaves) if leaf.path[:1] == (key,)]


def _can_stand_for(achieved: Leaf, desired: Leaf) -> bool:
    if (achieved.path[1:], achieved.kind, achieved.shape) != (desired.path[1:], desired.kind, desired.shape):
        return False
    if achieved.kind == "Box":
        return np.can_cast(achieved.dtype, desired.dtype, "same_kind" if desired.dtype.kind == "f" else "safe")
    # Text is kept as word codes, from which `compute_reward` could not be given the words again.
    return achieved.kind != "Text" and bool(((desired.low <= achieved.low) & (achieved.high <= desired.high)).all())
