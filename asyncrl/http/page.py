"""The dashboard as one document, put together from the files in `dashboard/`. It holds no data."""

import functools
import json
import secrets
from base64 import b64encode
from importlib.resources import files
from string import Template

from aiohttp import web

_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def response() -> web.Response:
    """Only scripts with this response's nonce run, and the modules that those import."""
    nonce, (page, parts) = secrets.token_urlsafe(16), _sources()
    headers = {"Content-Security-Policy": _POLICY.format(nonce=nonce), "Cache-Control": "no-store"}
    return web.Response(text=page.substitute(parts, nonce=nonce), content_type="text/html", headers=headers)


@functools.cache
def _sources() -> tuple[Template, dict[str, str]]:
    folder = files("asyncrl.http") / "dashboard"

    def read(name: str) -> str:
        return folder.joinpath(name).read_text("utf-8")

    def address(name: str) -> str:
        return "data:text/javascript;base64," + b64encode(f"{read(name)}//# sourceURL={name}".encode()).decode()

    modules = {
        file.name.removesuffix(".js"): address(file.name) for file in folder.iterdir() if file.name.endswith(".js")
    }
    return Template(read("index.html")), {
        "style": read("uplot/uPlot.min.css") + read("style.css"),
        "uplot": read("uplot/uPlot.iife.min.js"),
        "imports": json.dumps({"imports": modules}),
    }
