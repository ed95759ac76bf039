"""Asking a run from outside it: over HTTP while it is live, and from its files otherwise."""

from __future__ import annotations

import contextlib
import http.client
import json
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from asyncrl.errors import CheckpointError, ConfigError, Fault
from asyncrl.process.system import quote
from asyncrl.storage import checkpoints
from asyncrl.storage.layout import HTTP, STATUS, SUMMARY, is_live, read_json, require_run

_FULL_BYTES = 64 << 10


class Unreachable(Exception):
    """The run is not live, serves no HTTP, does not answer, or refused the request."""


def read_status(folder: Path) -> dict[str, Any]:
    require_run(folder)
    try:
        return request(folder, "GET", "/status", timeout_s=2)
    except Unreachable:
        pass
    live = is_live(folder)
    if (status := read_json(folder / STATUS)) is None:
        if summary := read_json(folder / SUMMARY):
            return summary
        status = {"state": "starting", "steps": 0, "workers": [], "learner": {}, "dir": str(folder)}
    if live:
        return status
    advice = f"Continue it with: asyncrl run --resume --dir {quote(str(folder))}"
    error = Fault("killed", "ended with no summary: it was killed, or its machine went down", advice=advice)
    if shutil.disk_usage(folder).free < _FULL_BYTES:
        error = Fault("disk", "ended with no summary", "its disk is full", advice=f"Make room there. {advice}")
    with contextlib.suppress(CheckpointError):  # on a full disk, the last status may be far older than the checkpoint
        if (saved := checkpoints.find(folder)[0]).steps > status["steps"]:
            status |= {"steps": saved.steps, "checkpoint": {"path": str(saved.path), "steps": saved.steps}}
    for child in (*status["workers"], status["learner"], status.get("inference"), status.get("evaluator")):
        if child:
            child["state"] = "stopped"
    return {**status, "state": "failed", "error": error.to_json(), "waiting_for": None, "eta_s": None}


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
