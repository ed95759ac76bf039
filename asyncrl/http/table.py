"""The routes of one run. The OpenAPI document is made from the same table."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncrl.http import handlers, openapi
from asyncrl.http.guard import guarded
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
    Route("GET", "/curves", handlers.curves, "Every metric, thinned. Takes axis, from and to.", {"type": "object"}),
    Route("GET", "/view", handlers.view, "For the dashboard: status, settings and events.", {"type": "object"}),
    Route("GET", "/ending", handlers.ending, "For the dashboard: waits a while for the end.", {"type": "object"}),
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

    def handler_for(route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if (found := run if isinstance(run, Run) else run(request)) is None:
                raise web.HTTPNotFound(text="There is no such run.")
            return await route.handler(found, request)

        return guarded(handle, token, public=route.public)

    return [web.route(r.method, prefix.rstrip("/") + r.path, handler_for(r), **_no_head(r)) for r in TABLE]


def _no_head(route: Route) -> dict[str, bool]:
    return {"allow_head": route.public} if route.method == "GET" else {}
