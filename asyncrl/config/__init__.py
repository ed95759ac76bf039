"""Settings: their types and defaults, and how files and `key=value` become one validated `Config`."""

from asyncrl.config.schema import Config

__all__ = ["Config"]
