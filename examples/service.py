"""A web service that starts runs and lets its clients watch and steer them.

    ASYNCRL_TOKEN=choose-one python examples/service.py 8080
    curl -X POST -H 'Authorization: Bearer choose-one' localhost:8080/runs/first

Then open http://localhost:8080/runs/first/#token=choose-one
"""

import hmac
import os
import sys
from contextlib import AsyncExitStack

from aiohttp import web

import asyncrl
import asyncrl.http

TOKEN = os.environ["ASYNCRL_TOKEN"]
runs: dict[str, asyncrl.Run] = {}
owner = AsyncExitStack()  # closing it checkpoints and stops every run


async def start_run(request: web.Request) -> web.Response:
    if not hmac.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {TOKEN}".encode()):
        raise web.HTTPUnauthorized
    name = request.match_info["name"]
    try:
        runs[name] = await owner.enter_async_context(asyncrl.start("CartPole-v1", dir=f"runs/{name}", resume=True))
    except asyncrl.ConfigError as error:
        raise web.HTTPConflict(text=str(error)) from None
    return web.json_response(runs[name].status(), status=201)


app = web.Application()
app.router.add_post("/runs/{name:[a-z0-9-]+}", start_run)
app.add_routes(
    asyncrl.http.routes(lambda request: runs.get(request.match_info["name"]), token=TOKEN, prefix="/runs/{name}")
)
app.on_shutdown.append(lambda app: owner.aclose())
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
