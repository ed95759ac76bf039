"""Listening on a port: for one run as long as it lasts, or for the board."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncrl.errors import ConfigError
from asyncrl.http import table
from asyncrl.http.guard import refusal
from asyncrl.run.run import Run

# aiohttp logs a traceback for each malformed request, which would block the loop on a full terminal.
_SILENT = logging.Logger("asyncrl.http", logging.CRITICAL)
#: How long the server stays to tell the dashboards that are open how the run ended.
_FAREWELL_S = 5.0
#: A comparison names each of its runs in the address.
_LONGEST_LINE = 1 << 16


def new_token() -> str:
    return os.environ.get("ASYNCRL_TOKEN") or secrets.token_urlsafe(24)


@asynccontextmanager
async def serving(run: Run) -> AsyncIterator[None]:
    settings, token = run.config.http, new_token()
    async with listening(table.routes(run, token=token), settings.host, settings.port, "http.port") as url:
        await run.announce(url, token)
        yield


@asynccontextmanager
async def listening(routes: list[web.RouteDef], host: str, port: int, port_option: str) -> AsyncIterator[str]:
    """Gives the URL."""
    awaiting_end: set[asyncio.Task[Any]] = set()

    @web.middleware
    async def answer(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path == "/ending" and (task := asyncio.current_task()):
            awaiting_end.add(task)
            task.add_done_callback(awaiting_end.discard)
        try:
            return await handler(request)
        except web.HTTPClientError as error:
            return refusal(error.status, error.reason)
        except Exception as error:
            return refusal(500, repr(error))

    app = web.Application(middlewares=[answer])
    app.add_routes(routes)
    options: dict[str, Any] = {"logger": _SILENT, "access_log": None, "max_line_size": _LONGEST_LINE}
    runner = web.AppRunner(app, shutdown_timeout=0.5, handler_cancellation=True, **options)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            raise ConfigError(
                f"Cannot serve HTTP on {host}:{port}: {reason}. Set another {port_option}, or 0 for any."
            ) from None
        host, port = runner.addresses[0][:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
    finally:
        try:
            if awaiting_end:
                await asyncio.wait(awaiting_end, timeout=_FAREWELL_S)
        finally:
            await runner.cleanup()
