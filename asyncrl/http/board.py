"""The routes of `asyncrl board`. Under `/runs/{run}`, they are those that the dashboard uses on a live run."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiohttp import web

from asyncrl.http import handlers, page, views
from asyncrl.http.guard import guarded
from asyncrl.http.shelf import Shelf

#: Calls the API of the live run in a folder, with a method, a route and a body. It blocks.
Forward = Callable[[Path, str, str, Any], dict[str, Any]]
_FORWARDED = (
    ("GET", "stacks"),
    ("POST", "pause|unpause|checkpoint|stop|workers/[0-9]+/restart"),
    ("PATCH", "config"),
)


def routes(root: Path, forward: Forward, token: str) -> list[web.RouteDef]:
    shelf = Shelf(root)

    async def folder_of(request: web.Request) -> Path:
        if (folder := await asyncio.to_thread(shelf.folder, request.match_info["run"])) is None:
            raise web.HTTPNotFound(text="There is no such run.")
        return folder

    async def dashboard(request: web.Request) -> web.Response:
        return page.response()

    async def listing(request: web.Request) -> web.Response:
        return await _answer(shelf.listing)

    async def comparison(request: web.Request) -> web.Response:
        query, span = request.query, views.Span.parse(request.query)
        ids, metric = query.get("runs", "").split("."), query.get("metric", "")
        return await _answer(lambda: shelf.comparison(ids, span, metric, by_seed="by_seed" in query))

    async def view(request: web.Request) -> web.Response:
        folder = await folder_of(request)
        return await _answer(lambda: shelf.run_view(folder))

    async def curves(request: web.Request) -> web.Response:
        folder, span = await folder_of(request), views.Span.parse(request.query)
        return await _answer(lambda: views.charts([[folder]], span))

    async def steer(request: web.Request) -> web.Response:
        folder = await folder_of(request)
        body = await handlers.read_changes(request) if request.method == "PATCH" else None
        return await _answer(lambda: forward(folder, request.method, f"/{request.match_info['route']}", body))

    table = [
        ("GET", "/", dashboard),
        ("GET", "/view", listing),
        ("GET", "/comparison", comparison),
        ("GET", "/runs/{run}/view", view),
        ("GET", "/runs/{run}/curves", curves),
        *((method, f"/runs/{{run}}/{{route:{pattern}}}", steer) for method, pattern in _FORWARDED),
    ]
    return [web.route(method, path, guarded(handler, token, public=path == "/")) for method, path, handler in table]


async def _answer(read: Callable[[], object]) -> web.Response:
    return web.json_response(text=await asyncio.to_thread(lambda: json.dumps(read())))
