"""The HTTP front end. `routes` mounts it in an aiohttp application of the host's."""

from asyncrl.http.table import routes

__all__ = ["routes"]
