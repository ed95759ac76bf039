"""Reading a run directory from outside its run. It imports little, so that `asyncrl status` is quick."""

import json
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.files import patiently
from asyncrl.process.system import try_lock

FORMAT = 2
RECORD, LOCK, CONFIG, HTTP = "run.json", ".lock", "config.yaml", "http.json"
STATUS, SUMMARY, METRICS, EVENTS, LOGS = "status.json", "summary.json", "metrics.jsonl", "events.jsonl", "logs"
TENSORBOARD, SCRAPED = "tensorboard", "scraped.json"
#: In the directory of a sweep, beside its runs.
SWEEP, BEST, PLOT = "sweep.json", "best.yaml", "comparison.png"
FAULTS, CALLS = "faults", "calls.pickle"
#: Holds room on the disk for the summary while the run is live.
RESERVE = ".reserve"


def is_live(folder: Path) -> bool:
    try:
        with (folder / LOCK).open("rb") as file:
            return not try_lock(file, shared=True)
    except FileNotFoundError:
        return False


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        content: dict[str, Any] = json.loads(patiently(path.read_bytes))
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ConfigError(f"{path} is damaged: {error}") from None
    return content


def spare_env_index(path: Path, envs: int) -> int:
    """An `env_index` that is in use neither by the run at `path`, which has `envs` in all, nor by a sweep around it."""
    for folder in path.resolve().parents[:3]:  # `path` may be a checkpoint
        if (folder / SWEEP).is_file() and is_live(folder):
            return int((read_json(folder / SWEEP) or {})["spare_env_index"])
    return envs if path.is_dir() and is_live(path) else 0


def require_run(folder: Path) -> None:
    if not (folder / RECORD).is_file():
        raise ConfigError(f"{folder} holds no run.")
