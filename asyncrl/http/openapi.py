"""The OpenAPI document."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from asyncrl.config.live import LIVE_KEYS
from asyncrl.run.run import Run
from asyncrl.run.status import STATES
from asyncrl.telemetry.history import FIELDS

Schema = dict[str, Any]


@dataclass(frozen=True)
class Route:
    """`returns` is a JSON schema, or another media type. A `public` route needs no token."""

    method: str
    path: str
    handler: Callable[[Run, web.Request], Awaitable[web.StreamResponse]]
    summary: str
    returns: Schema | str
    public: bool = False


def _object(**fields: Schema | str) -> Schema:
    """A type is a schema or a name; a `?` after the name also allows null."""
    named = {k: {"type": [v[:-1], "null"] if v[-1] == "?" else v} for k, v in fields.items() if isinstance(v, str)}
    return {"type": "object", "required": list(fields), "properties": {**fields, **named}}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _nullable(schema: Schema) -> Schema:
    return {**schema, "type": ["object", "null"]}


_CHILD = {"pid": "integer?", "state": "string", "restarts": "integer", "memory_mb": "number?"}
_FAULT = dict.fromkeys(("message", "kind", "who", "where", "traceback", "advice", "report"), "string")
_SHARES = dict.fromkeys(("workers_in_envs", "workers_in_inference", "workers_idle", "learner_busy"), "number")
HEALTH, SAVED, _ERROR = _object(ok="boolean"), _object(path="string"), _object(error="string")
HISTORY = _object(**dict.fromkeys(FIELDS, _array({"type": ["number", "null"]})))
STACKS = _object(
    processes=_array(_object(who="string", pid="integer?", state="string", phase="string", stack="string"))
)
CHANGES = {
    "type": "object",
    "properties": {key: {"type": ["number", "null"]} for key in LIVE_KEYS},
    "additionalProperties": False,
}
STATUS = _object(
    state={"enum": list(STATES)},
    reason="string?",
    waiting_for="string?",
    dir="string",
    **dict.fromkeys(("pid", "steps", "total_steps", "updates", "episodes", "restarts"), "integer"),
    **dict.fromkeys(("elapsed_s", "steps_per_s"), "number"),
    **dict.fromkeys(("eta_s", "return_mean", "length_mean"), "number?"),
    metrics={"type": "object", "additionalProperties": {"type": "number"}},
    bottleneck=_nullable(_object(limit={"enum": ["envs", "inference", "learner"]}, advice="string", **_SHARES)),
    evaluation=_nullable(_object(steps="integer")),
    checkpoint=_nullable(_object(path="string", steps="integer")),
    faults=_array(_object(count="integer", **_FAULT)),
    error=_nullable(_object(**_FAULT)),
    workers=_array(_object(id="integer", node="string?", envs="integer", steps="integer", share="number", **_CHILD)),
    learner=_object(device="string?", **_CHILD),
    inference=_nullable(_object(**_CHILD)),
    evaluator=_nullable(_object(**_CHILD)),
)


def document(routes: Iterable[Route]) -> Schema:
    return {
        "openapi": "3.1.0",
        "info": {"title": "asyncrl", "version": "1"},
        "servers": [{"url": "."}],
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "paths": {route.path: {route.method.lower(): _operation(route)} for route in routes},
    }


def _operation(route: Route) -> Schema:
    content = {route.returns: {}} if isinstance(route.returns, str) else _json(route.returns)
    operation: Schema = {
        "summary": route.summary,
        "security": [] if route.public else [{"token": []}],
        "responses": {
            "200": {"description": "Done.", "content": content},
            "4XX": {"description": "Refused, with the reason.", "content": _json(_ERROR)},
            "5XX": {"description": "Failed.", "content": _json(HEALTH if route.returns is HEALTH else _ERROR)},
        },
    }
    if "{id}" in route.path:
        operation["parameters"] = [{"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}}]
    if route.method == "PATCH":
        operation["requestBody"] = {"required": True, "content": _json(CHANGES)}
    return operation


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
