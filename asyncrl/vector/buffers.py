"""Where the results of steps are kept: arrays in shared memory, and beside them what is no array."""

import reprlib
from collections.abc import Mapping
from functools import reduce
from mmap import mmap
from operator import getitem
from typing import Any

from gymnasium import spaces as gym

from asyncrl.envs.describe import describe
from asyncrl.envs.spaces import Description, Spaces
from asyncrl.errors import BadData
from asyncrl.rollout.arena import Carver
from asyncrl.vector.messages import Plan

Path = tuple[Any, ...]
ARRAY_SPACES = (gym.Box, gym.Discrete, gym.MultiDiscrete, gym.MultiBinary)
_NOTHING: Description = {"kind": "Tuple", "items": []}


class Buffers:
    """A row for each env. It is the worker's while a request for that env is out, and otherwise the user's thread's."""

    def __init__(self, plan: Plan, memory: mmap | None) -> None:
        """With no memory, only `size` means anything."""
        new, count = Carver(memory), plan.count
        self.obs = [new((count, *shape), dtype) for shape, dtype in plan.probe.arrays]
        self.rewards = new((count,), "float64")
        self.terminated = new((count,), "bool")
        self.truncated = new((count,), "bool")
        #: What each index has completed, for `EnvHealth`.
        self.steps = new((count,), "int64")
        self.episodes = new((count,), "int64")
        self.size = new.offset


class ObservationParts:
    """Parts an observation space into arrays, which are checked as in a run, and objects such as text and graphs."""

    def __init__(self, space: gym.Space[Any]) -> None:
        self._space = space
        self.object_paths: list[Path] = []
        self.spaces = Spaces({"observation": self._describe(space, ()), "action": _NOTHING, "mask": None})
        self._paths = [leaf.path for leaf in self.spaces.observation.leaves] + self.object_paths

    def objects_in(self, obs: Any) -> list[Any]:
        try:
            return [reduce(getitem, path, obs) for path in self.object_paths]
        except LookupError, TypeError:
            raise BadData(f"observation is {reprlib.repr(obs)}, expected one of {self._space}") from None

    def assemble(self, values: list[Any]) -> Any:
        """Nest a value for each array, followed by one for each object, in the shape of the space."""
        if self._paths == [()]:
            return values[0]
        return _assemble(self._space, (), dict(zip(self._paths, values, strict=True)))

    def _describe(self, space: gym.Space[Any], path: Path) -> Description:
        if isinstance(space, ARRAY_SPACES):
            return describe(space, "observation")
        if isinstance(space, gym.Dict | gym.Tuple):
            items = [[key, self._describe(part, (*path, key))] for key, part in _parts(space).items()]
            return {"kind": "Dict" if isinstance(space, gym.Dict) else "Tuple", "items": items}
        self.object_paths.append(path)
        return _NOTHING


def _parts(space: Any) -> Mapping[Any, gym.Space[Any]]:
    return space.spaces if isinstance(space, gym.Dict) else dict(enumerate(space.spaces))


def _assemble(space: gym.Space[Any], path: Path, values: dict[Path, Any]) -> Any:
    if not isinstance(space, gym.Dict | gym.Tuple):
        return values[path]
    parts = {key: _assemble(part, (*path, key), values) for key, part in _parts(space).items()}
    return parts if isinstance(space, gym.Dict) else tuple(parts.values())
