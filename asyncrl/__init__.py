"""Reinforcement learning on environments that crash and hang."""

import importlib
from typing import TYPE_CHECKING, Any

from asyncrl.api import compare, evaluate, export, load_policy, start, sweep, train
from asyncrl.errors import CallFailed, CheckpointError, ConfigError, RunFailed

if TYPE_CHECKING:
    from asyncrl.config import Config
    from asyncrl.policy.saved import Policy
    from asyncrl.run.run import Run
    from asyncrl.vector.opening import make_vec

__all__ = [
    "CallFailed",
    "CheckpointError",
    "Config",
    "ConfigError",
    "Policy",
    "Run",
    "RunFailed",
    "compare",
    "evaluate",
    "export",
    "load_policy",
    "make_vec",
    "start",
    "sweep",
    "train",
]

# Every child process imports this package, and most need neither pydantic nor torch.
_ON_DEMAND = {
    "Config": "asyncrl.config",
    "Policy": "asyncrl.policy.saved",
    "Run": "asyncrl.run.run",
    "make_vec": "asyncrl.vector.opening",
}


def __getattr__(name: str) -> Any:
    if name == "sb3":
        return importlib.import_module("asyncrl.sb3")
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_DEMAND[name]), name)
