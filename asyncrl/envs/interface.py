"""Telling a user what their target is, when it is not an env that asyncrl can step."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

from asyncrl import references
from asyncrl.envs.layers import definition, is_pettingzoo, layers, place_of
from asyncrl.errors import BadData, ConfigError

OLD_API = (
    "If it was written for the old gym API, port it to Gymnasium: reset(seed=, options=) returns observation and "
    "info, and step returns observation, reward, terminated, truncated and info."
)
_PETTINGZOO = (
    "a PettingZoo env. `asyncrl run` takes it as it is, but it has no vector form and takes no Gymnasium wrappers."
)
#: By the package and the name of a base class.
_OTHER_KINDS = {
    ("stable_baselines3", "VecEnv"): (
        "a Stable-Baselines3 VecEnv. Name the single env inside it, and set env.count: asyncrl runs the copies, "
        "and normalises observations and rewards itself."
    ),
    ("pettingzoo", "ParallelEnv"): _PETTINGZOO,
    ("pettingzoo", "AECEnv"): _PETTINGZOO,
    ("ray", "MultiAgentEnv"): "an RLlib env for several agents. Give it PettingZoo's parallel API.",
    ("dm_env", "Environment"): "a dm_env environment. Return shimmy.DmControlCompatibilityV0(env) from a factory.",
    ("gym", "VectorEnv"): "a vector env of the old gym package. Name the single env inside it, and set env.count.",
}


def refuse_unbuilt(made: Any, maker: Any) -> None:
    """`made` is what a factory or a wrapper returned."""
    if made is None:
        problem = "None. End it with `return env`."
    elif isinstance(made, type):
        problem = f"the class {made.__name__}, and not an env. Call it: `return {made.__name__}()`."
    elif inspect.isroutine(made) or isinstance(made, functools.partial):
        problem = f"a function, and not an env. Call it: `return {_name(made).replace('<lambda>', 'function')}()`."
    else:
        return
    where = place_of(maker)
    raise ConfigError(f"{_name(maker)}{f' ({where})' if where else ''} returned {problem}")


def refuse_other_kinds(env: Any) -> None:
    if kind := _other_kind(type(env)):
        raise ConfigError(f"The env ({type(env).__name__}) is {kind}")


def check_interface(env: Any) -> None:
    refuse_other_kinds(env)
    if isinstance(env, VectorEnv):
        raise ConfigError("The env is a vector env. Set env.vector=true, or name a single env.")
    missing = [name for name in ("observation_space", "action_space", "reset", "step") if not _defines(env, name)]
    if missing:
        raise ConfigError(f"The env is a {type(env).__name__}, which has no {', '.join(missing)}.")
    for layer in _reached(env, "reset"):
        # Gymnasium's wrappers pass `options` on, even if they were given none.
        if not _fits(layer.reset, seed=0) and (layer is env or not _fits(layer.reset, seed=0, options=None)):
            problem = f"takes no seed. {OLD_API}"
            if accepts(layer.reset, "seed"):
                problem = "needs more than a seed. Write `def reset(self, *, seed=None, options=None)`."
            raise BadData(f"reset() {problem}", definition(layer, "reset"))
    for layer in _reached(env, "step"):
        if not _fits(layer.step, 0):
            raise BadData("step() must take one argument, the action.", definition(layer, "step"))


def check_mask_method(env: Any, method: Callable[..., Any]) -> None:
    if not _fits(method):
        raise BadData("action_masks() must take no argument.", definition(env, "action_masks"))


def _defines(env: Any, name: str) -> bool:
    if isinstance(inspect.getattr_static(env, name, None), property) and not isinstance(env, gymnasium.Wrapper):
        getattr(env, name)  # `hasattr` would hide an AttributeError in the user's own code
    return hasattr(env, name)


def _reached(env: Any, method: str) -> Iterator[Any]:
    """The layers that get our arguments. A wrapper that is not Gymnasium's may pass others to the env inside it."""
    for layer in layers(env):
        yield layer
        if not str(getattr(getattr(layer, method), "__module__", "")).startswith("gymnasium."):
            return


def wrap(env: Any, wrapper: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Apply one of `env.wrappers`."""
    name = _name(wrapper)
    if is_gymnasium_wrapper(wrapper) and isinstance(env, VectorEnv):
        hint = f", such as gymnasium.wrappers.vector:{name}" if hasattr(gymnasium.wrappers.vector, name) else ""
        raise ConfigError(f"{name} wraps a single env. With env.vector, env.wrappers must be vector wrappers{hint}.")
    if isinstance(wrapper, type) and issubclass(wrapper, VectorWrapper) and isinstance(env, gymnasium.Env):
        raise ConfigError(f"{name} wraps a vector env. Name the wrapper for a single env, or set env.vector=true.")
    try:
        wrapped = wrapper(env, **arguments)
    except Exception as error:
        if is_gymnasium_wrapper(wrapper) or not is_pettingzoo(env):
            refuse_other_kinds(env)
        if isinstance(error, TypeError) and (misfit := _misfit(wrapper, env, **arguments)):
            raise ConfigError(f"{name} in env.wrappers cannot be called: {misfit}{_example(wrapper)}") from None
        raise
    refuse_unbuilt(wrapped, wrapper)
    return wrapped


def is_gymnasium_wrapper(wrapper: Any) -> bool:
    return isinstance(wrapper, type) and issubclass(wrapper, gymnasium.Wrapper)


@contextlib.contextmanager
def naming_misfits(factory: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Arguments that do not fit raise before the user's code is entered, so no traceback would point at it."""
    try:
        yield
    except TypeError:
        if not (misfit := _misfit(factory, **arguments)):
            raise
        if is_gymnasium_wrapper(factory) and "argument: 'env'" in misfit:
            raise ConfigError(f"{_name(factory)} is a wrapper. Name an env, and list this in env.wrappers.") from None
        where = place_of(inspect.getattr_static(factory, "__init__") if isinstance(factory, type) else factory)
        raise BadData(f"env.kwargs do not fit it: {misfit}", where) from None


def takes(factory: Callable[..., Any], name: str) -> bool:
    return name in _parameters(factory)


def accepts(factory: Callable[..., Any], name: str) -> bool:
    """By name, or through `**kwargs`."""
    return any(x.name == name or x.kind is x.VAR_KEYWORD for x in _parameters(factory).values())


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    with contextlib.suppress(TypeError, ValueError):  # a builtin may have no signature
        return dict(references.signature(function).parameters)
    return {}


def _misfit(function: Any, /, *given: Any, **named: Any) -> str:
    """Why the arguments do not fit, or nothing."""
    try:
        with contextlib.suppress(ValueError):  # a builtin may have no signature
            references.signature(function).bind(*given, **named)
    except TypeError as error:
        known = _parameters(function)
        return f"{error}." + "".join(references.suggest(str(name), known) for name in named if name not in known)
    return ""


def _fits(method: Any, *given: Any, **named: Any) -> bool:
    if inspect.ismethod(method):  # the same for each env of its class
        return _function_fits(method.__func__, None, *given, **named)
    return not _misfit(method, *given, **named)


@functools.lru_cache(256)
def _function_fits(function: Any, *given: Any, **named: Any) -> bool:
    return not _misfit(function, *given, **named)


def _example(wrapper: Any) -> str:
    """How to write the entry, with the arguments that the wrapper needs after the env."""
    others = [*_parameters(wrapper).values()][1:]
    needed = [x.name for x in others if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if not needed:
        return ""
    module, place = (
        getattr(wrapper, "__module__", ""),
        place_of(getattr(wrapper, "__init__", None)) or place_of(wrapper),
    )
    if module.startswith("gymnasium.wrappers."):
        module = module.rpartition(".")[0]
    elif module.startswith("asyncrl_user_"):
        module = place.rpartition(":")[0]
    kwargs = ", ".join(f"{name}: ..." for name in needed)
    return f"\nGive it its arguments: 'env.wrappers=[{{id: \"{module}:{_name(wrapper)}\", kwargs: {{{kwargs}}}}}]'"


def _other_kind(kind: type) -> str | None:
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__]
    return next((_OTHER_KINDS[base] for base in bases if base in _OTHER_KINDS), None)


def _name(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))
