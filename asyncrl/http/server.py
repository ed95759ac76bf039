"""Serving one run for as long as it lasts."""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncrl.errors import ConfigError
from asyncrl.http.table import refusal, routes
from asyncrl.run.run import Run

# aiohttp logs a traceback for each malformed request, which would block the loop on a full terminal.
_SILENT = logging.Logger("asyncrl.http", logging.CRITICAL)


@web.middleware
async def _json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPClientError as error:
        return refusal(error.status, error.reason)
    except Exception as error:
        return refusal(500, repr(error))


@asynccontextmanager
async def serving(run: Run) -> AsyncIterator[None]:
    settings, token = run.config.http, os.environ.get("ASYNCRL_TOKEN") or secrets.token_urlsafe(24)
    app = web.Application(middlewares=[_json_errors])
    app.add_routes(routes(run, token=token))
    runner = web.AppRunner(app, logger=_SILENT, access_log=None, shutdown_timeout=0.5, handler_cancellation=True)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host, settings.port).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            raise ConfigError(
                f"Cannot serve HTTP on {settings.host}:{settings.port}: {reason}. Set another http.port, or 0 for any."
            ) from None
        host, port = runner.addresses[0][:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        await run.announce(f"http://{f'[{host}]' if ':' in host else host}:{port}", token)
        yield
    finally:
        await runner.cleanup()
