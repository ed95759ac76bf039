"""`asyncrl board`: the dashboard, over every run under a folder."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from asyncrl.cli import client, control
from asyncrl.errors import NotRunning
from asyncrl.http.board import routes
from asyncrl.http.server import listening, new_token


async def serve(folder: Path, host: str, port: int) -> int:
    token = new_token()
    async with listening(routes(folder, _forward, token), host, port, "--port") as url:
        # A token that was drawn here is stored nowhere else. One that the user chose stays out of logs.
        is_known = os.environ.get("ASYNCRL_TOKEN") and not sys.stdout.isatty()
        click.echo(f"{url}/#token={'TOKEN' if is_known else quote(token, safe='')}")
        await asyncio.Event().wait()
    return 0


def _forward(folder: Path, method: str, route: str, body: Any) -> dict[str, Any]:
    timeout_s = control.SAVE_TIMEOUT_S if route == "/checkpoint" else 30
    try:
        return client.request(folder, method, route, body, timeout_s=timeout_s)
    except client.Unreachable as error:
        raise NotRunning(str(error)) from None
