"""Passing the warnings of asyncrl's own checks from a child to the run's user, who does not read the child's log."""

import warnings
from collections.abc import Callable
from typing import Any

from asyncrl.envs.text import TextCut, codes
from asyncrl.errors import Fault


def forward_warnings(send: Callable[[Fault], None]) -> None:
    """Each is sent once, also if the env's code has turned warnings off."""
    show, sent = warnings.showwarning, set[str]()

    def forward(message: Warning | str, *where: Any) -> None:
        if not isinstance(message, TextCut):
            show(message, *where)
        elif (text := str(message)) not in sent:
            sent.add(text)
            send(Fault("bad_data", "got a text that is too long", text))

    warnings.showwarning = forward  # type: ignore[assignment]
    warnings.simplefilter("default", TextCut)
    codes.cache_clear()  # it would not warn again of a text that it has seen
