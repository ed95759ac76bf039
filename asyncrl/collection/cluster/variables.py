"""Keeping Ray from changing the environment variables that a node's envs inherit."""

import contextlib
import os

import psutil

FOR_ACTORS = {
    # Else Ray, as an actor exits, kills its children and with them the janitor that would end their simulators.
    "RAY_kill_child_processes_on_worker_exit": "false",
    # Else older versions hide the node's GPUs from an actor that reserves none, and so from envs that render on one.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_THREADS = "OMP_NUM_THREADS"


def drop_rays_thread_count() -> None:
    """Unless the node was started with one, Ray sets it to the CPUs of the whole actor, which all its workers share."""
    with contextlib.suppress(psutil.Error):
        if any(process.name() == "raylet" and _THREADS in process.environ() for process in psutil.Process().parents()):
            return
    os.environ.pop(_THREADS, None)
