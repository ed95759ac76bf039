"""From a recipe to a live env."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import pickle
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from asyncrl import references
from asyncrl.envs.layers import definition, has_time_limit, is_coroutine, layers, place_of, refuse_running_statistics
from asyncrl.envs.vector import Single, Vector
from asyncrl.errors import BadData, ConfigError
from asyncrl.recipe import EnvRecipe

OLD_API = (
    "If it was written for the old gym API, port it to Gymnasium (reset(seed=, options=) returns observation and "
    "info; step returns observation, reward, terminated, truncated and info), or wrap it in shimmy's "
    "GymV21CompatibilityV0."
)
_ENVS_EXTRA = "Box2D, MuJoCo and Atari come with asyncrl's `envs` extra: pip install '.[envs]' in its checkout."
_NAMING = "An env from another package is named module:EnvId, and your own path/to/file.py:ClassName."


@dataclass(frozen=True)
class Built:
    """`step_limit` is a time limit that the caller has to apply; `has_limit` also counts the env's own."""

    env: Any
    coroutine: bool
    step_limit: int | None
    has_limit: bool
    info_keys: tuple[str, ...] = ()
    info_sums: tuple[str, ...] = ()


class EnvMaker:
    def __init__(self, recipe: EnvRecipe) -> None:
        source, self._kwargs, wrappers = pickle.loads(recipe.payload)
        self._source = _resolve(source) if isinstance(source, str) else source
        self._wrappers = [(references.load(wrapper), kwargs) for wrapper, kwargs in wrappers]
        self.recipe = recipe
        self._registered_limit: int | None = None
        if isinstance(spec := self._source, EnvSpec) and not recipe.vector:
            limit = self._kwargs.pop("max_episode_steps", spec.max_episode_steps)
            # Gymnasium's wrappers for order and time cannot await, and a driver does their work anyway. Only under
            # the wrappers that the id itself lists does the time limit stay in its place.
            stays = bool(spec.additional_wrappers) and not recipe.max_episode_steps
            self._source = replace(spec, order_enforce=False, max_episode_steps=limit if stays else None)
            self._registered_limit = None if stays else limit
        self.known_coroutine = is_coroutine(self._source)

    def create(self, index: int) -> Any:
        """Call the class or factory. What it returns may still have to be awaited before `finish`."""
        source = self._source
        if self.recipe.vector:
            return Single(self.create_vector(index, 1))
        if not isinstance(source, EnvSpec):
            with _naming_misfits(source, arguments := self._arguments(source, index)):
                return source(**arguments)
        try:
            entry: Any = source.entry_point
            arguments = self._arguments(factory := load_env_creator(entry) if isinstance(entry, str) else entry, index)
            if entry == "ale_py.env:AtariEnv" and not self._wrappers and "obs_type" not in arguments:
                return _atari(source, arguments)
            with _naming_misfits(factory, {**source.kwargs, **arguments}):
                return gymnasium.make(source, disable_env_checker=True, **arguments)
        except gymnasium.error.DependencyNotInstalled as error:
            raise ConfigError(f"{source.id} needs a package that is missing: {error}\n{_ENVS_EXTRA}") from None

    def create_vector(self, first: int, count: int) -> Vector:
        source = self._source
        if not isinstance(source, EnvSpec):
            if not _takes(source, "num_envs"):
                raise ConfigError("With env.vector, the env's class or factory must take `num_envs`.")
            seed = {"seed": random.getrandbits(30)} if _takes(source, "seed") else {}  # EnvPool takes none at reset
            env = source(**{**seed, **self._arguments(source, first), "num_envs": count})
        elif source.vector_entry_point is None:
            raise ConfigError(f"{source.id} has no vector form of its own. Leave env.vector off.")
        else:
            # As for ALE's single env: true scores, and only the threads that this worker was meant to have.
            ours: dict[str, Any] = {"render_mode": "rgb_array"} if self.recipe.render else {}
            if "ale_py" in str(source.vector_entry_point):
                ours = {"reward_clipping": False, "num_threads": 1}
            env = gymnasium.make_vec(source, count, "vector_entry_point", **{**ours, **self._kwargs})
        return Vector(self._wrapped(env), count)

    def finish(self, env: Any) -> Built:
        """Wrap and check what `create` returned."""
        logged, limit = (self.recipe.info_keys, self.recipe.info_sums), self.recipe.max_episode_steps
        if isinstance(env, Single):
            return Built(env, False, None, env.vector.has_time_limit, *logged)
        if not limit and self._registered_limit:
            # Under the user's wrappers, the limit counts the inner env's steps. Otherwise counting here is quicker.
            if self._wrappers and not is_coroutine(env):
                env = gymnasium.wrappers.TimeLimit(env, self._registered_limit)
            else:
                limit = self._registered_limit
        _check_interface(env := self._wrapped(env))
        return Built(env, is_coroutine(env), limit, bool(limit) or has_time_limit(env), *logged)

    def _wrapped(self, env: Any) -> Any:
        for wrapper, kwargs in self._wrappers:
            env = wrapper(env, **kwargs)
        if not self.recipe.own_trainer:
            refuse_running_statistics(env)
        return env

    def _arguments(self, factory: Callable[..., Any], index: int) -> dict[str, Any]:
        arguments = dict(self._kwargs)
        if _takes(factory, "env_index"):
            arguments["env_index"] = self.recipe.first_index + index
        if self.recipe.render:
            modes = getattr(factory, "metadata", {}).get("render_modes")
            if ("rgb_array" in modes) if modes else _takes(factory, "render_mode"):
                arguments["render_mode"] = "rgb_array"
        return arguments


def seed_globals(seed: int) -> None:
    """For envs that draw from the process-wide generators."""
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def _naming_misfits(factory: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Arguments that do not fit raise before the user's code is entered, so no traceback would point at it."""
    try:
        yield
    except TypeError:
        try:
            with contextlib.suppress(ValueError):  # a builtin may have no signature
                (signature := inspect.signature(factory)).bind(**arguments)
        except TypeError as error:
            known = signature.parameters
            hint = "".join(references.suggest(str(name), known) for name in arguments if name not in known)
            where = place_of(inspect.getattr_static(factory, "__init__") if isinstance(factory, type) else factory)
            raise BadData(f"env.kwargs do not fit it: {error}.{hint}", where) from None
        raise


def _takes(factory: Callable[..., Any], name: str) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # a builtin may have no signature
        return name in inspect.signature(factory).parameters
    return False


def _resolve(name: str) -> EnvSpec | Callable[..., Any]:
    source, _, env_id = name.rpartition(":")
    if source:
        references.load_module(source)
        if env_id not in gymnasium.registry and all(map(str.isidentifier, env_id.split("."))):
            return references.load(name)
    elif env_id not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    if env_id in gymnasium.registry or versions:
        return gymnasium.registry.get(env_id) or max(versions, key=lambda spec: spec.version or 0)
    hint = _ENVS_EXTRA if env_id.startswith("ALE/") else _NAMING
    raise ConfigError(f"There is no env {name!r}.{references.suggest(env_id, gymnasium.registry)}\n{hint}")


def _atari(spec: EnvSpec, arguments: dict[str, Any]) -> Any:
    """Mnih et al.'s frames: every fourth, grey, 84x84, four stacked. Lives and rewards are left as they are."""
    env = gymnasium.make(spec, disable_env_checker=True, **{"frameskip": 1, **arguments})
    skip = 4 if arguments.get("frameskip", 1) == 1 else 1
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env, frame_skip=skip), 4)


def _check_interface(env: Any) -> None:
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise ConfigError("The env is a vector env. Set env.vector=true, or name a single env.")
    missing = [name for name in ("observation_space", "action_space", "reset", "step") if not hasattr(env, name)]
    if missing:
        raise ConfigError(f"The env is a {type(env).__name__}, which has no {', '.join(missing)}.")
    if type(env.action_space).__module__.startswith("gym."):
        raise BadData(f"its spaces come from the gym package. {OLD_API}", definition(env, "reset"))
    for layer in layers(env):
        try:
            inspect.signature(layer.reset).bind(seed=0)
        except ValueError:  # a builtin with no signature
            continue
        except TypeError:
            raise BadData(f"reset() takes no seed. {OLD_API}", definition(layer, "reset")) from None
