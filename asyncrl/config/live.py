"""Changing the settings of a live run."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

from asyncrl.config.schema import Config
from asyncrl.config.sources import Settings, merge, nest
from asyncrl.config.validate import validate
from asyncrl.errors import ConfigError
from asyncrl.references import suggest

LIVE_KEYS = (
    "algo.lr",
    "algo.entropy_weight",
    "workers.start_timeout_s",
    "workers.reset_timeout_s",
    "workers.step_timeout_s",
    "workers.outage_timeout_s",
    "workers.max_restarts",
    "workers.max_memory_mb",
    "learner.timeout_s",
    "learner.max_restarts",
    "checkpoint.every_s",
    "stall_timeout_s",
    "total_steps",
    "max_time_s",
    "stop_at_return",
)


def changed(config: Config, values: Mapping[str, object]) -> Config:
    """The config with all of the dotted keys set, or an error that lists every problem."""
    problems = [] if values else ["no setting was given"]
    for key, value in values.items():
        if key not in LIVE_KEYS or (key.startswith("algo.") and not hasattr(config.algo, key.removeprefix("algo."))):
            hint = suggest(str(key), set(LIVE_KEYS) - {key}) or f" These can: {', '.join(LIVE_KEYS)}."
            problems.append(f"{key}: cannot be changed in this run.{hint}")
        # Text is refused before it is looked at, so that ${env:NAME} cannot be used to read the environment.
        elif value is not None and not isinstance(value, int | float):
            problems.append(f"{key}: should be a number")
    if problems:
        raise ConfigError("Nothing was changed:\n  " + "\n  ".join(problems))
    given: Settings = {"env": {"id": "unused"}}
    checked = validate(reduce(merge, (nest(key, value) for key, value in values.items()), given))
    result = config.updated({key: checked.get(key) for key in values})
    result._templates = {
        path: text for path, text in config._templates.items() if ".".join(map(str, path)) not in values
    }
    return result
