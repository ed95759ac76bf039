"""The routes, each a thin layer over `Run`."""

from __future__ import annotations

import hmac

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncrl.run.run import Run


def application(run: Run, token: str) -> web.Application:
    async def healthz(request: web.Request) -> web.Response:
        healthy = run.state != "failed"
        return web.json_response({"ok": healthy}, status=200 if healthy else 503)

    async def status(request: web.Request) -> web.Response:
        return web.json_response(run.snapshot())

    async def stacks(request: web.Request) -> web.Response:
        return web.json_response({"processes": await run.stacks()})

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if request.match_info.handler is not healthz and not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            reason = "Send `Authorization: Bearer TOKEN`, with the token from http.json in the run's directory."
            return web.json_response({"error": reason}, status=401, headers={"WWW-Authenticate": "Bearer"})
        try:
            return await handler(request)
        except web.HTTPClientError as error:
            return web.json_response({"error": error.reason}, status=error.status)

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/healthz", healthz), web.get("/status", status), web.get("/stacks", stacks)])
    return app
