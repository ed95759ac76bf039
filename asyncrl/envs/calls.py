"""Making the user's own calls into training envs, as for a curriculum."""

import inspect
import pickle
from typing import Any

import cloudpickle

from asyncrl.envs.layers import innermost, layers
from asyncrl.envs.messages import EnvCall, Unsendable
from asyncrl.errors import BadCall
from asyncrl.references import suggest


def make_call(call: EnvCall, env: Any) -> Any:
    """Make the call on the outermost layer that has the name. The result may have to be awaited."""
    args, kwargs = _arguments(call)
    owner = _owner(call, env)
    try:
        if call.kind == "set_attr":
            if inspect.isfunction(inspect.getattr_static(type(owner), call.name, None)) and not callable(args[0]):
                raise BadCall(f"{call.name!r} is a method. Use call({call.name!r}, ...).")
            return setattr(owner, call.name, args[0])
        found = getattr(owner, call.name)
        if call.kind == "call" and not callable(found):
            raise BadCall(f"{call.name!r} is not a method. Use get_attr or set_attr.")
        return found if call.kind == "get_attr" else found(*args, **kwargs)
    except (TypeError, AttributeError) as error:
        # With no frame below this one, the arguments did not fit, or the attribute cannot be set.
        if error.__traceback__ and error.__traceback__.tb_next is None:
            raise BadCall(str(error)) from None
        raise


def make_vector_call(call: EnvCall, env: Any, count: int) -> list[Any]:
    """One result for each env. A vector that has no envs inside it to call answers for them all."""
    inner = layers(env)[-1]
    if not hasattr(inner, "call") or any(hasattr(layer, call.name) for layer in layers(env)):
        return [make_call(call, env)] * count
    if not all(inner.call("has_wrapper_attr", call.name)):
        raise BadCall(f"it has no {call.name!r}.")
    args, kwargs = _arguments(call)
    if call.kind == "call":
        return list(inner.call(call.name, *args, **kwargs))
    if call.kind == "get_attr":
        return list(inner.call("get_wrapper_attr", call.name))
    inner.call("set_wrapper_attr", call.name, args[0])
    return [None] * count


def packed(result: Any) -> bytes:
    """A call's result, for the caller."""
    try:
        data: bytes = cloudpickle.dumps(result)
    except Exception as error:
        return pickle.dumps(Unsendable(str(error)))
    return data


def _arguments(call: EnvCall) -> Any:
    try:
        return pickle.loads(call.arguments)
    except Exception as error:
        raise BadCall(f"its worker cannot load the arguments of {call.name!r}: {error}. Pass plain data.") from None


def _owner(call: EnvCall, env: Any) -> Any:
    candidates = [*layers(env), innermost(env)]
    # A wrapper that forwards unknown names to its env seems to have them, but setting one there would hide it.
    owners = [layer for layer in candidates if call.name in dir(layer)]
    if owner := owners or [layer for layer in reversed(candidates) if hasattr(layer, call.name)]:
        return owner[0]
    raise BadCall(f"it has no {call.name!r}.{suggest(call.name, dir(candidates[-1]))}")
