"""What stands before every route: the token, the origin, and errors as JSON."""

import hmac
import re
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncrl.errors import CheckpointError, ConfigError, NotRunning, RunFailed


def guarded(handler: Callable[[web.Request], Awaitable[web.StreamResponse]], token: str, *, public: bool) -> Handler:
    if not re.fullmatch(r"[!-~]+", token):
        raise ConfigError("The HTTP token must be printable ASCII with no spaces, and not empty.")
    expected = f"Bearer {token}".encode()

    async def handle(request: web.Request) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != request.host:
            return refusal(403, "Requests from another origin are refused.")
        offered = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if not public and not hmac.compare_digest(offered, expected):
            response = refusal(401, "Send `Authorization: Bearer TOKEN`. A run's http.json has its token.")
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        try:
            return await handler(request)
        except web.HTTPClientError as error:
            return refusal(error.status, error.text or error.reason)
        except (ConfigError, NotRunning, CheckpointError, RunFailed) as error:
            return refusal({ConfigError: 400, NotRunning: 409}.get(type(error), 500), str(error))

    return handle


def refusal(status: int, reason: str) -> web.Response:
    return web.json_response({"error": reason}, status=status)
