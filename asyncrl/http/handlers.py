"""What each route does: a thin layer over `Run`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from aiohttp import web

from asyncrl.errors import ConfigError
from asyncrl.http import prometheus
from asyncrl.run.run import Run

MOST_BODY_BYTES = 16 * 1024
_READ_TIMEOUT_S = 10
#: A client that takes nothing for this long is dropped.
_WRITE_TIMEOUT_S = 30

_PAGE = (files("asyncrl.http") / "dashboard.html").read_text("utf-8")
_SCRIPT = b64encode(sha256(re.findall("(?s)<script>(.*)</script>", _PAGE)[0].encode()).digest()).decode()
_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_SCRIPT}'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; form-action 'none'; frame-ancestors 'none'"
)


async def dashboard(run: Run, request: web.Request) -> web.Response:
    return web.Response(text=_PAGE, content_type="text/html", headers={"Content-Security-Policy": _POLICY})


async def healthz(run: Run, request: web.Request) -> web.Response:
    healthy = run.state != "failed"
    return web.json_response({"ok": healthy}, status=200 if healthy else 503)


async def status(run: Run, request: web.Request) -> web.Response:
    return web.json_response(run.lifetime.snapshot())


async def history(run: Run, request: web.Request) -> web.Response:
    return web.json_response(run.history())


async def metrics(run: Run, request: web.Request) -> web.Response:
    return web.Response(
        body=prometheus.render(run, run.lifetime.snapshot()), headers={"Content-Type": prometheus.CONTENT_TYPE}
    )


async def stacks(run: Run, request: web.Request) -> web.Response:
    return web.json_response({"processes": await run.stacks()})


async def events(run: Run, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        try:
            async with contextlib.aclosing(run.follow()) as stream:
                async for event in stream:
                    async with asyncio.timeout(_WRITE_TIMEOUT_S):
                        await response.write(f"event: {event['event']}\ndata: {json.dumps(event)}\n\n".encode())
        except TimeoutError:
            if request.transport:
                request.transport.abort()
    return response


async def pause(run: Run, request: web.Request) -> web.Response:
    await run.pause()
    return await status(run, request)


async def unpause(run: Run, request: web.Request) -> web.Response:
    await run.unpause()
    return await status(run, request)


async def checkpoint(run: Run, request: web.Request) -> web.Response:
    return web.json_response({"path": str(await run.checkpoint())})


async def stop(run: Run, request: web.Request) -> web.Response:
    run.lifetime.request_stop()
    return await status(run, request)


async def restart(run: Run, request: web.Request) -> web.Response:
    try:
        await run.restart_worker(int(request.match_info["id"]))
    except (ValueError, IndexError):
        raise web.HTTPNotFound(text="There is no such worker.") from None
    return await status(run, request)


async def change(run: Run, request: web.Request) -> web.Response:
    try:
        async with asyncio.timeout(_READ_TIMEOUT_S):
            # A host's middleware may have read the body already, under the host's own limit.
            limited = request.clone(client_max_size=MOST_BODY_BYTES) if request.can_read_body else request
            values = json.loads(await limited.read())
    except TimeoutError:
        raise web.HTTPRequestTimeout(text="The body did not arrive.") from None
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise ConfigError(f"The body is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError('The body should be an object, such as {"algo.lr": 1e-4}.')
    return web.json_response(await run.set(values))
