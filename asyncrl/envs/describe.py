"""Gymnasium spaces to descriptions, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from asyncrl.envs import text
from asyncrl.envs.goals import has_goals
from asyncrl.envs.layers import goal_method, mask_reader
from asyncrl.envs.spaces import Description, Spaces, Tree, compact
from asyncrl.errors import ConfigError
from asyncrl.recipe import EDITION


def describe_env(env: Any, obs: Any, info: Any, edition: int = EDITION) -> Spaces:
    """The env's spaces. Its first observation and info show whether it masks actions."""
    description: Description = {
        "observation": describe(env.observation_space, "observation", edition),
        "action": describe(env.action_space, "action"),
        "mask": None,
        "edition": edition,
    }
    spaces = Spaces(description)
    for tree, name in ((spaces.observation, "observation"), (spaces.action, "action")):
        if not sum(leaf.size for leaf in tree.leaves):
            raise ConfigError(f"The env's {name} space is empty.")
    if has_goals(spaces) and goal_method(env, "compute_reward"):
        description["compute_reward"] = True
    if not spaces.choices:
        return spaces
    if isinstance(info, Mapping) and "action_mask" in info:
        description["mask"] = "info"
    elif isinstance(obs, Mapping) and "action_mask" in obs:
        description["mask"] = "observation"
    elif mask_reader(env):
        description["mask"] = "method"
    return Spaces(description)


def describe(space: Any, name: str, edition: int = EDITION) -> Description:
    if isinstance(space, gym.Dict):
        # Sorted, so that envs and checkpoints agree on the leaves whatever order the keys were written in.
        items = sorted(space.spaces.items(), key=lambda item: str(item[0]))
        described = {
            "kind": "Dict",
            "items": [[key, describe(part, f"{name}[{key!r}]", edition)] for key, part in items],
        }
        # An env may go through an action's values in the order of its space.
        reordered = name.startswith("action") and list(space.spaces) != [key for key, _ in items]
        return {**described, "order": list(space.spaces)} if reordered else described
    if isinstance(space, gym.Tuple):
        parts = [[i, describe(part, f"{name}[{i}]", edition)] for i, part in enumerate(space.spaces)]
        return {"kind": "Tuple", "items": parts}
    if isinstance(space, gym.Box):
        return _leaf("Box", space, space.low, space.high)
    if isinstance(space, gym.Discrete):
        return _leaf("Discrete", space, space.start, int(space.start) + int(space.n) - 1)
    if isinstance(space, gym.MultiDiscrete):
        return _leaf("MultiDiscrete", space, space.start, space.start + (space.nvec - 1))
    if isinstance(space, gym.MultiBinary):
        return _leaf("MultiBinary", space, 0, 1)
    if name.startswith("observation") and isinstance(space, gym.Space) and np.dtype(space.dtype).kind == "U":
        codes = {"kind": "Text", "dtype": "int16", "low": 0, "high": text.VOCABULARY - 1}
        if edition == 1:
            return {**codes, "shape": [text.FEWEST_TOKENS]}
        return {**codes, "shape": [text.tokens_for(getattr(space, "max_length", None))], "with_signs": True}
    if space is None or callable(space) or isinstance(space, dict | list | tuple | int):
        raise ConfigError(
            f"The env's {name} space is {space!r}, which is no space. In the constructor, set it to one from "
            "gymnasium.spaces, such as Discrete(4), Box(0, 1, (3,)) or Dict({...})."
        )
    raise ConfigError(
        f"The env's {name} space is {space!r}, which asyncrl cannot use. Turn it into Box, Discrete, MultiDiscrete "
        "or MultiBinary, or a Dict or Tuple of these, with a wrapper in env.wrappers (pad what varies in length)."
    )


def to_gymnasium(tree: Tree) -> gym.Space[Any]:
    """The space again. A text field comes back as the Box of word codes that stands for it."""

    def nest(value: Any) -> Any:
        if isinstance(value, dict):
            return gym.Dict({key: nest(part) for key, part in value.items()})
        return gym.Tuple(map(nest, value)) if isinstance(value, tuple) else value

    parts: list[gym.Space[Any]] = []
    for leaf in tree.leaves:
        if leaf.kind == "Discrete":
            parts.append(gym.Discrete(leaf.choices[0], start=int(leaf.low)))
        elif leaf.kind == "MultiDiscrete":
            parts.append(gym.MultiDiscrete(np.reshape(leaf.choices, leaf.shape), start=leaf.low.copy()))
        elif leaf.kind == "MultiBinary":
            parts.append(gym.MultiBinary(leaf.shape[0] if len(leaf.shape) == 1 else leaf.shape))
        else:
            parts.append(gym.Box(leaf.low.copy(), leaf.high.copy(), dtype=leaf.dtype.type))
    space: gym.Space[Any] = nest(tree.assemble(parts))
    return space


def _leaf(kind: str, space: gym.Space[Any], low: Any, high: Any) -> Description:
    bounds = {"low": compact(np.asarray(low)), "high": compact(np.asarray(high))}
    return {"kind": kind, "shape": [int(n) for n in space.shape or ()], "dtype": np.dtype(space.dtype).name, **bounds}
