"""Reading, setting and calling an env's attributes, through its wrappers."""

import pickle
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from asyncrl.vector.messages import Answer, Call
from asyncrl.vector.pickling import dumps

#: Repeating one of these on a rebuilt env would restore nothing.
_NOT_SETTINGS = ("reset", "step", "render", "close", "seed")


async def apply(call: Call, env: Any, invoke: Callable[..., Awaitable[Any]]) -> Answer:
    """`invoke` runs a function of the env's under a deadline. A property is the env's code too."""
    if call.action == "set":
        await invoke(_set, env, call.name, *call.args)
        return Answer(changes_env=True)
    try:
        (found,) = await invoke(_get, env, call.name)
    except AttributeError:
        if call.action == "has":
            return Answer(False)
        raise
    if call.action == "has":
        return Answer(True)
    if call.action == "get" or not callable(found):
        return Answer(found)
    value = await invoke(lambda: found(*call.args, **call.kwargs))
    is_question = value is not None and not call.args and not call.kwargs
    return Answer(value, changes_env=not is_question and call.name not in _NOT_SETTINGS)


def refusal(error: Exception, index: int) -> bytes:
    """The pickled answer that has the user's thread raise this error."""
    note = f"Raised by env {index}, in its worker:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        error.add_note(note)
        pickle.loads(answer := dumps(Answer(error=error)))
    except Exception:
        return dumps(Answer(error=RuntimeError(note)))
    return answer


def _get(env: Any, name: str) -> tuple[Any]:
    """In a tuple, so that an attribute that can be awaited is not."""
    return (env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name),)


def _set(env: Any, name: str, value: Any) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env, name, value)
