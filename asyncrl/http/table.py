"""The routes, and the guard in front of them. The OpenAPI document is made from the same table."""

from __future__ import annotations

import hmac
import re
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncrl.errors import CheckpointError, ConfigError, NotRunning, RunFailed
from asyncrl.http import handlers, openapi
from asyncrl.http.openapi import Route
from asyncrl.run.run import Run


async def _document(run: Run, request: web.Request) -> web.Response:
    return web.json_response(openapi.document(TABLE))


TABLE = (
    Route("GET", "/", handlers.dashboard, "The dashboard. It holds no data.", "text/html", public=True),
    Route("GET", "/healthz", handlers.healthz, "200, or 503 once the run has failed.", openapi.HEALTH, public=True),
    Route("GET", "/openapi.json", _document, "This document.", {"type": "object"}, public=True),
    Route("GET", "/status", handlers.status, "The status.", openapi.STATUS),
    Route("GET", "/history", handlers.history, "Curves of the whole run, thinned.", openapi.HISTORY),
    Route("GET", "/metrics", handlers.metrics, "The status for Prometheus.", "text/plain"),
    Route("GET", "/events", handlers.events, "Recent events, then new ones up to the last.", "text/event-stream"),
    Route("GET", "/stacks", handlers.stacks, "Where every process is.", openapi.STACKS),
    Route("POST", "/pause", handlers.pause, "Start no new rollout or update.", openapi.STATUS),
    Route("POST", "/unpause", handlers.unpause, "Go on.", openapi.STATUS),
    Route("POST", "/checkpoint", handlers.checkpoint, "Write a checkpoint, and answer once it is.", openapi.SAVED),
    Route("POST", "/stop", handlers.stop, "Begin to checkpoint and end the run.", openapi.STATUS),
    Route("POST", "/workers/{id}/restart", handlers.restart, "Have a worker closed and replaced.", openapi.STATUS),
    Route("PATCH", "/config", handlers.change, "Change all of these settings, or none.", openapi.CHANGES),
)


def routes(run: Run | Callable[[web.Request], Run | None], *, token: str, prefix: str = "") -> list[web.RouteDef]:
    """The API for `app.add_routes`. For many runs, pass a function that finds a request's, as by `/runs/{name}`."""
    if not re.fullmatch(r"[!-~]+", token):
        raise ConfigError("The HTTP token must be printable ASCII with no spaces, and not empty.")
    expected = f"Bearer {token}".encode()

    def guarded(route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            origin = request.headers.get("Origin")
            if origin is not None and origin.partition("://")[2] != request.host:
                return refusal(403, "Requests from another origin are refused.")
            offered = request.headers.get("Authorization", "").encode(errors="surrogateescape")
            if not route.public and not hmac.compare_digest(offered, expected):
                response = refusal(401, "Send `Authorization: Bearer TOKEN`. The run's http.json has the token.")
                response.headers["WWW-Authenticate"] = "Bearer"
                return response
            if (found := run if isinstance(run, Run) else run(request)) is None:
                return refusal(404, "There is no such run.")
            try:
                return await route.handler(found, request)
            except web.HTTPClientError as error:
                return refusal(error.status, error.text or error.reason)
            except (ConfigError, NotRunning, CheckpointError, RunFailed) as error:
                return refusal({ConfigError: 400, NotRunning: 409}.get(type(error), 500), str(error))

        return handle

    return [web.route(r.method, prefix.rstrip("/") + r.path, guarded(r), **_no_head(r)) for r in TABLE]


def refusal(status: int, reason: str) -> web.Response:
    return web.json_response({"error": reason}, status=status)


def _no_head(route: Route) -> dict[str, bool]:
    return {"allow_head": route.public} if route.method == "GET" else {}
