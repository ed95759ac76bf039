"""The OpenAPI document."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

from aiohttp import web
from pydantic import TypeAdapter

from asyncrl.config.live import LIVE_KEYS
from asyncrl.run.run import Run
from asyncrl.telemetry.history import FIELDS
from asyncrl.telemetry.status import Stack, Status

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


class _Health(TypedDict):
    ok: bool


class _Saved(TypedDict):
    path: str


class _Refusal(TypedDict):
    error: str


class _Stacks(TypedDict):
    processes: list[Stack]


def _schema(kind: Any) -> Schema:
    """The JSON schema of a type, with its parts written out in place."""
    schema = TypeAdapter(kind).json_schema()
    parts = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(parts[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items() if key != "title"}

    return dict(inline(schema))


HEALTH, SAVED, _ERROR, STACKS, STATUS = map(_schema, (_Health, _Saved, _Refusal, _Stacks, Status))
HISTORY = {"type": "object", "required": list(FIELDS), "properties": dict.fromkeys(FIELDS, _schema(list[float | None]))}
CHANGES = {
    "type": "object",
    "properties": {key: {"type": ["number", "null"]} for key in LIVE_KEYS},
    "additionalProperties": False,
}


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
