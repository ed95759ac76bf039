"""Looking through an env's wrappers."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from asyncrl.envs.values import is_empty
from asyncrl.errors import ConfigError
from asyncrl.errors.frames import is_users_file

_PASSIVE = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
ONE_OBJECT = (
    "The env's factory gave the same env object twice, so several envs would step one state. Build a new env in each "
    "call: pass `lambda: MyEnv()` and not `lambda: env`."
)


class AgentsWrapper:
    """The base of asyncrl's own layer around a PettingZoo env."""

    env: Any


def layers(env: Any) -> list[Any]:
    """The env and all that it wraps, outermost first."""
    if isinstance(env, gymnasium.Wrapper | VectorWrapper | AgentsWrapper):
        return [env, *layers(env.env)]
    if is_pettingzoo(env):  # its wrappers have no common base
        inner = [held for name in ("env", "aec_env") if is_pettingzoo(held := vars(env).get(name))]
        return [env, *layers(inner[0])] if inner else [env]
    return [env]


def is_pettingzoo(env: Any) -> bool:
    return _derives_from(env, "AECEnv") or _derives_from(env, "ParallelEnv")


def is_turn_based(env: Any) -> bool:
    return _derives_from(env, "AECEnv")


def _derives_from(env: Any, name: str) -> bool:
    """An env can be one of PettingZoo's only if that has been imported."""
    return isinstance(env, getattr(sys.modules.get("pettingzoo"), name, ()))


def all_layers(env: Any) -> list[Any]:
    """`layers`, and then those of an old gym env under shimmy's adapter."""
    found = layers(env)
    inner = getattr(found[-1], "__dict__", {}).get("gym_env")
    while inner is not None:
        found.append(inner)
        inner = inner.env if getattr(inner, "unwrapped", inner) is not inner and hasattr(inner, "env") else None
    return found


def innermost(env: Any) -> Any:
    """Also looks through an adapter that is no Gymnasium wrapper, and keeps an env as `env` or `_env`."""
    inner = all_layers(env)[-1]
    for name in ("env", "_env"):
        held = getattr(inner, "__dict__", {}).get(name)
        if isinstance(held, gymnasium.Env | VectorEnv) and held is not inner:
            return innermost(held)
    return inner


def is_gymnasiums_own(env: Any) -> bool:
    """Whether none of the user's code would see an action."""
    *outer, inner = layers(env)
    return type(inner).__module__.startswith("gymnasium.envs.") and all(type(layer) in _PASSIVE for layer in outer)


def is_coroutine(env: Any) -> bool:
    methods = (getattr(layer, name, None) for layer in layers(env) for name in ("step", "reset"))
    return any(inspect.iscoroutinefunction(f) for method in methods if method for f in (method, inspect.unwrap(method)))


def has_time_limit(env: Any) -> bool:
    """Whether every episode is known to end. An Atari emulator has a limit in frames."""
    found = all_layers(env)
    limited = any(isinstance(layer, wrappers.TimeLimit) or type(layer).__name__ == "TimeLimit" for layer in found)
    return limited or hasattr(found[-1], "ale")


def mask_reader(env: Any) -> Callable[[], Any] | None:
    """A call that gives the outermost `action_masks`, which is a method, a property or an attribute."""
    for layer in layers(env):
        found = getattr(layer, "action_masks", None)
        if callable(found):
            return found  # type: ignore[no-any-return]
        if isinstance(found, Sized) and not isinstance(found, str) and not is_empty(found):
            return partial(getattr, layer, "action_masks")
    return None


def goal_method(env: Any, name: str, part: int = 0) -> Callable[..., Any] | None:
    """The outermost `compute_reward` or `compute_terminated`. A vector that has none may have it in its env `part`."""
    for layer in (*all_layers(env), innermost(env)):
        if callable(method := getattr(layer, name, None)):
            return method  # type: ignore[no-any-return]
        if isinstance(layer, SyncVectorEnv):
            return goal_method(layer.envs[part], name)
        if isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", name)):
            return lambda *args: layer.call(name, *args)[part]
    return None


def definition(env: Any, *methods: str) -> str:
    """The `file:line` of the outermost of these methods that the user wrote, or else of the innermost env's."""
    places = [
        place for layer in all_layers(env) for function in _code_for(layer, methods) if (place := place_of(function))
    ]
    return next(filter(is_users_file, places), places[-1] if places else "")


def place_of(function: Any) -> str:
    function = function.fget if isinstance(function, property) else getattr(function, "func", function)
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def _code_for(layer: Any, methods: tuple[str, ...]) -> Iterator[Any]:
    for name in methods:
        method = inspect.getattr_static(layer, name, None)
        if place_of(method) and isinstance(layer, gymnasium.Wrapper) and name not in ("step", "reset"):
            yield method
            # A library's wrapper, such as TransformObservation, does its work with a function that it was given.
            yield from filter(inspect.isfunction, vars(layer).values())
        elif name in ("step", "reset", "action_masks"):
            yield method


def refuse_running_statistics(env: Any) -> None:
    """Gymnasium's normalisers keep statistics for each env, which no checkpoint holds and each rebuild loses."""
    for layer in layers(env):
        if getattr(layer, "_update_running_mean", False):
            what = "observations" if hasattr(layer, "obs_rms") else "rewards"
            raise ConfigError(
                f"The env is wrapped in {type(layer).__name__}. Its statistics would differ between envs, restarts "
                "and evaluation, and would not be saved. Remove it, with any clipping that follows it: asyncrl "
                f"normalises {what} itself, saves the statistics with the weights and reports raw returns."
            )
