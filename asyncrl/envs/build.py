"""From a recipe to a live env."""

import importlib.util
import pickle
import random
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from asyncrl import references
from asyncrl.envs import atari, interface, old_gym
from asyncrl.envs.interface import naming_misfits, takes
from asyncrl.envs.layers import has_time_limit, is_coroutine, is_pettingzoo, refuse_running_statistics
from asyncrl.envs.shaping import Shaping
from asyncrl.envs.vector import Single, Vector
from asyncrl.errors import ConfigError
from asyncrl.recipe import EDITION, EnvRecipe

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
    edition: int = EDITION
    shaping: Shaping | None = None


class EnvMaker:
    def __init__(self, recipe: EnvRecipe) -> None:
        source, self._kwargs, wrappers = pickle.loads(recipe.payload)
        self._source = _resolve(source) if isinstance(source, str) else source
        self._wrappers = [(references.load(wrapper), kwargs) for wrapper, kwargs in wrappers]
        self._usual_atari = atari.is_atari(self._source) and not wrappers and "obs_type" not in self._kwargs
        if atari.is_atari(self._source) and not wrappers and recipe.edition > 1:
            # ALE's vector env is another task, and no quicker: the emulator takes nearly all the time.
            recipe = replace(recipe, vector=False)
        if recipe.vector and recipe.max_episode_steps:
            raise ConfigError("A vector env keeps its own time limit, so give env.max_episode_steps in env.kwargs.")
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
            with naming_misfits(source, arguments := self._arguments(source, index)):
                return source(**arguments)
        try:
            entry: Any = source.entry_point
            arguments = self._arguments(factory := load_env_creator(entry) if isinstance(entry, str) else entry, index)
            if self._usual_atari and self.recipe.edition == 1:
                return atari.make_first_edition(source, arguments)
            if self._usual_atari:
                protocol, arguments = atari.split_arguments(source, arguments)
            with naming_misfits(factory, {**source.kwargs, **arguments}):
                env = gymnasium.make(source, disable_env_checker=True, **arguments)
            return atari.Atari(env, protocol) if self._usual_atari else env
        except gymnasium.error.DependencyNotInstalled as error:
            raise ConfigError(f"{source.id} needs a package that is missing: {error}\n{_ENVS_EXTRA}") from None

    def create_vector(self, first: int, count: int) -> Vector:
        source = self._source
        if not isinstance(source, EnvSpec):
            if not takes(source, "num_envs"):
                raise ConfigError("With env.vector, the env's class or factory must take `num_envs`.")
            seed = {"seed": random.getrandbits(30)} if takes(source, "seed") else {}  # EnvPool takes none at reset
            with naming_misfits(source, arguments := {**seed, **self._arguments(source, first), "num_envs": count}):
                env = source(**arguments)
            interface.refuse_unbuilt(env, source)
        elif source.vector_entry_point is None:
            raise ConfigError(f"{source.id} has no vector form of its own. Leave env.vector off.")
        else:
            env = gymnasium.make_vec(source, count, "vector_entry_point", **self._vector_arguments(source))
        interface.refuse_other_kinds(env := self._wrapped(env))
        return Vector(env, count)

    def finish(self, env: Any) -> Built:
        """Wrap and check what `create` returned."""
        logged, limit = (self.recipe.info_keys, self.recipe.info_sums), self.recipe.max_episode_steps
        if isinstance(env, Single):
            return Built(env, False, None, env.vector.has_time_limit, *logged, self.recipe.edition)
        interface.refuse_unbuilt(env, self._source)
        if not limit and self._registered_limit:
            # Under the user's wrappers, the limit counts the inner env's steps. Otherwise counting here is quicker,
            # but a user's own trainer may look for the wrapper, change its limit or reset the env through a call.
            if (self._wrappers or self.recipe.own_trainer) and not is_coroutine(env):
                env = gymnasium.wrappers.TimeLimit(env, self._registered_limit)
            else:
                limit = self._registered_limit
        if not is_pettingzoo(env := self._wrapped(env)) or self.recipe.own_trainer:
            interface.check_interface(env)
        shaping = env.shaping if isinstance(env, atari.Atari) else None
        return Built(
            env, is_coroutine(env), limit, bool(limit) or has_time_limit(env), *logged, self.recipe.edition, shaping
        )

    def _wrapped(self, env: Any) -> Any:
        for wrapper, kwargs in self._wrappers:
            # Any other wrapper may be one of old gym's, or the user's own way from there to Gymnasium.
            env = interface.wrap(
                old_gym.adapted(env) if interface.is_gymnasium_wrapper(wrapper) else env, wrapper, kwargs
            )
        env = env if self.recipe.vector else old_gym.adapted(env)
        if not self.recipe.own_trainer:
            refuse_running_statistics(env)
        return env

    def _arguments(self, factory: Callable[..., Any], index: int) -> dict[str, Any]:
        arguments = dict(self._kwargs)
        if takes(factory, "env_index"):
            arguments["env_index"] = self.recipe.first_index + index
        if self.recipe.render and _renders_on_request(factory):
            arguments["render_mode"] = "rgb_array"
        return arguments

    def _vector_arguments(self, spec: EnvSpec) -> dict[str, Any]:
        if not atari.is_atari(spec):
            return {**({"render_mode": "rgb_array"} if self.recipe.render else {}), **self._kwargs}
        # True scores, and only the threads that this worker was meant to have.
        arguments = {"reward_clipping": False, "num_threads": 1, **self._kwargs}
        if steps := arguments.pop("max_episode_steps", None):
            arguments["max_num_frames_per_episode"] = steps * arguments.get("frameskip", spec.kwargs["frameskip"])
        return arguments


def seed_globals(seed: int) -> None:
    """For envs that draw from the process-wide generators."""
    random.seed(seed)
    np.random.seed(seed)


def _renders_on_request(factory: Any) -> bool:
    metadata = getattr(factory, "metadata", None)  # on a Wrapper's class, this is a property
    if modes := isinstance(metadata, dict) and metadata.get("render_modes"):
        return "rgb_array" in modes and interface.accepts(factory, "render_mode")
    return takes(factory, "render_mode")


def _resolve(name: str) -> EnvSpec | Callable[..., Any]:
    source, _, env_id = name.rpartition(":")
    module = references.load_module(source) if source else None
    if spec := _registered(env_id, exactly=bool(source) and _names_attribute(env_id)):
        return spec
    if source and _names_attribute(env_id):
        return references.load(name)
    # Some packages register their ids only when their `envs` module is imported.
    further = f"{source}.envs" if hasattr(module, "__path__") else None if source else "ale_py"
    if further and importlib.util.find_spec(further):
        importlib.import_module(further)
    if spec := _registered(env_id) or old_gym.spec_of(env_id):
        return spec
    own = [spec.id for spec in gymnasium.registry.values() if str(spec.entry_point).startswith(f"{source}.")]
    hint = (
        _ENVS_EXTRA if env_id.startswith("ALE/") else f"{source} has the ids {reprlib.repr(own)}." if own else _NAMING
    )
    raise ConfigError(f"There is no env {name!r}.{references.suggest(env_id, own or gymnasium.registry)}\n{hint}")


def _names_attribute(name: str) -> bool:
    return all(map(str.isidentifier, name.split(".")))


def _registered(env_id: str, *, exactly: bool = False) -> EnvSpec | None:
    """An id with no version means its newest."""
    if exactly or env_id in gymnasium.registry:
        return gymnasium.registry.get(env_id)
    versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == env_id]
    return max(versions, key=lambda spec: spec.version or 0, default=None)
