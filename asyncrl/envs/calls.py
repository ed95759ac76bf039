"""Making the user's own calls into training envs, as for a curriculum."""

from __future__ import annotations

import pickle
from typing import Any

from asyncrl.envs.layers import innermost, layers
from asyncrl.envs.messages import EnvCall
from asyncrl.references import suggest


def make_call(call: EnvCall, env: Any) -> Any:
    """Make the call on the outermost layer that has the name. The result may have to be awaited."""
    args, kwargs = pickle.loads(call.arguments)
    owner = _owner(call, env)
    if call.kind == "set_attr":
        return setattr(owner, call.name, args[0])
    found = getattr(owner, call.name)
    return found if call.kind == "get_attr" else found(*args, **kwargs)


def make_vector_call(call: EnvCall, env: Any, count: int) -> list[Any]:
    """One result for each env. A vector that has no envs inside it to call answers for them all."""
    inner = layers(env)[-1]
    if not hasattr(inner, "call") or any(hasattr(layer, call.name) for layer in layers(env)):
        return [make_call(call, env)] * count
    if not all(inner.call("has_wrapper_attr", call.name)):
        raise AttributeError(f"The env has no {call.name!r}.")
    args, kwargs = pickle.loads(call.arguments)
    if call.kind == "call":
        return list(inner.call(call.name, *args, **kwargs))
    if call.kind == "get_attr":
        return list(inner.call("get_wrapper_attr", call.name))
    inner.call("set_wrapper_attr", call.name, args[0])
    return [None] * count


def _owner(call: EnvCall, env: Any) -> Any:
    candidates = [*layers(env), innermost(env)]
    # A wrapper that forwards unknown names to its env seems to have them, but setting one there would hide it.
    owners = [layer for layer in candidates if call.name in dir(layer)]
    if owner := owners or [layer for layer in reversed(candidates) if hasattr(layer, call.name)]:
        return owner[0]
    raise AttributeError(f"The env has no {call.name!r}.{suggest(call.name, dir(candidates[-1]))}")
