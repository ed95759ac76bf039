"""Asking a run from outside it: over HTTP while it is live, and from its files otherwise."""

import http.client
import json
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from asyncrl.errors import ConfigError
from asyncrl.results.status import stored_status
from asyncrl.storage.layout import HTTP, is_live, read_json, require_run


class Unreachable(Exception):
    """The run is not live, serves no HTTP, does not answer, or refused the request."""


def read_status(folder: Path) -> dict[str, Any]:
    require_run(folder)
    try:
        return request(folder, "GET", "/status", timeout_s=2)
    except Unreachable:
        return stored_status(folder)


def request(folder: Path, method: str, route: str, body: Any = None, *, timeout_s: float = 30) -> dict[str, Any]:
    """Call the HTTP API of the run in `folder`, directly and through no proxy."""
    require_run(folder)
    if not is_live(folder):  # its port may be someone else's by now, who must not get the token
        raise Unreachable(f"The run in {folder} is not live.")
    try:
        address = read_json(folder / HTTP)
    except PermissionError:
        raise Unreachable(f"The run in {folder} belongs to another user.") from None
    if address is None:
        raise Unreachable(f"The run in {folder} serves no HTTP. Start it with http.enabled=true.")
    connection = http.client.HTTPConnection(urlsplit(address["url"]).netloc, timeout=timeout_s)
    try:
        headers = {"Authorization": f"Bearer {address['token']}", "Content-Type": "application/json"}
        connection.request(method, route, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        answer: dict[str, Any] = json.load(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Unreachable(f"The run in {folder} does not answer at {address['url']}: {error}") from None
    finally:
        connection.close()
    if response.status != 200:
        raise (ConfigError if response.status == 400 else Unreachable)(answer["error"])
    return answer
