"""What each route does: a thin layer over `Run`."""

import asyncio
import contextlib
import json
from typing import Any

from aiohttp import web

from asyncrl.errors import ConfigError
from asyncrl.http import page, prometheus, views
from asyncrl.results.record import as_json
from asyncrl.run.run import Run

MOST_BODY_BYTES = 16 * 1024
_READ_TIMEOUT_S = 10
#: A client that takes nothing for this long is dropped.
_WRITE_TIMEOUT_S = 30
#: How long a request for the ending waits, before the page has to ask again.
_ENDING_WAIT_S = 10


async def dashboard(run: Run, request: web.Request) -> web.Response:
    return page.response()


async def view(run: Run, request: web.Request) -> web.Response:
    return web.json_response(await _view_of(run))


async def curves(run: Run, request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(views.charts, [[run.dir]], views.Span.parse(request.query)))


async def ending(run: Run, request: web.Request) -> web.Response:
    while not run.lifetime.done.is_set():
        try:
            await asyncio.wait_for(run.lifetime.done.wait(), _ENDING_WAIT_S)
        except TimeoutError:
            if not run.lifetime.ending:
                return web.json_response({})
    charts = await asyncio.to_thread(views.charts, [[run.dir]], views.Span())
    return web.json_response({"view": await _view_of(run), "charts": charts})


async def _view_of(run: Run) -> dict[str, Any]:
    status = run.lifetime.snapshot()
    return await asyncio.to_thread(lambda: views.run_view(run.dir, status, as_json(run.settings())))


async def healthz(run: Run, request: web.Request) -> web.Response:
    healthy = run.state != "failed"
    return web.json_response({"ok": healthy}, status=200 if healthy else 503)


async def status(run: Run, request: web.Request) -> web.Response:
    return web.json_response(run.lifetime.snapshot())


async def history(run: Run, request: web.Request) -> web.Response:
    return web.json_response(run.history())


async def metrics(run: Run, request: web.Request) -> web.Response:
    return web.Response(body=await prometheus.render(run), headers={"Content-Type": prometheus.CONTENT_TYPE})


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
    except ValueError, IndexError:
        raise web.HTTPNotFound(text="There is no such worker.") from None
    return await status(run, request)


async def change(run: Run, request: web.Request) -> web.Response:
    return web.json_response(await run.set(await read_changes(request)))


async def read_changes(request: web.Request) -> dict[str, Any]:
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
    return values
