"""Passwords and keys among the env's arguments: finding them, and keeping them out of what others may read."""

import json
import os
import re
from typing import Any
from urllib.parse import unquote

from asyncrl.config.schema import Config
from asyncrl.config.templates import KeyPath, map_leaves, variables_in

#: Stands for a secret that was written in the settings themselves.
MASK = "<secret>"
_PASSWORD = r"password|passwd|pwd|passphrase"
_NAME = rf"{_PASSWORD}|secret|token|credentials?|authorization|(?:api|access|secret|private|account|licen[cs]e)[_-]?key"
_SECRET_KEY = re.compile(rf"(?i)(?:{_NAME}|(?<![a-z])(?:pass|auth))$")
#: Tokens of a vocabulary are no secret.
_TEXT_TOKEN = re.compile(r"(?i)(?:bos|eos|pad|unk|sep|cls|mask|start|stop|end)_token$")
#: The password of a URL, and `password=...` in a connection string or a query.
_INSIDE = re.compile(
    rf"(?i)://[^/\s:]*:([^/\s]+)@|(?:{_NAME})\s*=\s*(?:'([^']+)'|\"([^\"]+)\"|\{{([^}}]+)\}}|([^\s;&]+))"
)
#: A shorter value may be a port or a count, and masking it inside other words would garble them.
SHORTEST_SECRET = 6


def masked(path: KeyPath, value: Any) -> Any:
    """A setting's value with any secret in it replaced by `MASK`."""
    if not _secrets_in(path, value):
        return value
    if _is_secret_key(path) and not variables_in(str(value)):
        return MASK
    return _INSIDE.sub(_mask_password, value)


def secret_values(tree: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """The values in `tree` that hold a secret, by their paths."""
    leaves: dict[KeyPath, Any] = {}
    map_leaves(tree, leaves.setdefault, path)
    return {path: value for path, value in leaves.items() if _secrets_in(path, value)}


def unmasked(settings: dict[str, Any], private: dict[str, Any]) -> dict[str, Any]:
    """`settings` with each masked value taken from `private`, if it is the same there but for the secret."""
    known: dict[KeyPath, Any] = {}
    map_leaves(private, known.setdefault)

    def fill(path: KeyPath, value: Any) -> Any:
        return known[path] if path in known and isinstance(value, str) and masked(path, known[path]) == value else value

    return dict(map_leaves(settings, fill))


class Redactor:
    """Masks the secrets of the env's and the wrappers' arguments wherever a text quotes them."""

    def __init__(self, config: Config) -> None:
        self._masks: dict[str, str] = {}
        wrappers = [*config.env.wrappers, *(config.eval.env.wrappers or ())]
        arguments = [config.env.kwargs, config.eval.env.kwargs, *(wrapper.kwargs for wrapper in wrappers)]
        map_leaves(arguments, self._note_literal, ("kwargs",))
        for path, template in config._templates.items():
            for name in variables_in(template) if "kwargs" in path else ():
                if len(value := os.environ.get(name, "")) >= SHORTEST_SECRET:
                    self._note(value, f"${{env:{name}}}")
        forms = sorted(self._masks, key=len, reverse=True)
        patterns = [
            re.escape(form) if len(form) >= SHORTEST_SECRET else rf"(?<!\w){re.escape(form)}(?!\w)" for form in forms
        ]
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._masks[match[0]], text)

    def split(self, output: bytes) -> tuple[bytes, bytes]:
        """Part output into what can be masked now, and an end that may be the start of a secret still being printed."""
        cut = len(output)
        forms = [form.encode(errors="replace") for form in self._masks]
        for form in forms:
            size = next((size for size in range(len(form) - 1, 0, -1) if output.endswith(form[:size])), 0)
            cut = min(cut, len(output) - size)
        # The cut must not fall inside a whole secret either.
        while starts := [at for form in forms if 0 <= (at := output.find(form, max(0, cut - len(form) + 1))) < cut]:
            cut = min(starts)
        return output[:cut], output[cut:]

    def _note_literal(self, path: KeyPath, value: Any) -> None:
        for secret in _secrets_in(path, value):
            self._note(secret, MASK)

    def _note(self, secret: str, mask: str) -> None:
        lines = [
            line for line in secret.splitlines() if len(line) >= SHORTEST_SECRET
        ]  # a report may indent a key's lines
        for form in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], unquote(secret), *lines):
            self._masks[form] = mask


def _is_secret_key(path: KeyPath) -> bool:
    key = next(part for part in reversed(path) if isinstance(part, str))
    return bool(_SECRET_KEY.search(key)) and not _TEXT_TOKEN.search(key)


def _secrets_in(path: KeyPath, value: Any) -> list[str]:
    if "kwargs" not in path:
        return []
    if type(value) is int and re.search(rf"(?i)(?:{_PASSWORD})$", str(path[-1])):
        return [str(value)]
    if not isinstance(value, str) or not value:
        return []
    found = [match[match.lastindex or 0] for match in _INSIDE.finditer(value)]
    return [value, value.split()[-1], *found] if _is_secret_key(path) and value.strip() else found


def _mask_password(match: re.Match[str]) -> str:
    group = match.lastindex or 0
    if variables_in(match[group]):
        return match[0]
    return match.string[match.start() : match.start(group)] + MASK + match.string[match.end(group) : match.end()]
