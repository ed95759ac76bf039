"""Changing the settings of a live run."""

from collections.abc import Mapping

from asyncrl.config.schema import Config
from asyncrl.config.sources import from_keywords
from asyncrl.config.validate import known_keys, validate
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
    known = {*known_keys(), *(f"algo.{name}" for name, _ in config.algo)}
    live = [key for key in LIVE_KEYS if key in known]
    for key, value in values.items():
        if key not in live:
            # Only a key that does not exist can be a slip of the pen.
            hint = "" if key in known or key in LIVE_KEYS else suggest(str(key), live)
            problems.append(f"{key}: cannot be changed in this run." + (hint or f" These can: {', '.join(live)}."))
        # Text is refused before it is looked at, so that ${env:NAME} cannot be used to read the environment.
        elif value is not None and not isinstance(value, int | float):
            problems.append(f"{key}: should be a number")
    if problems:
        raise ConfigError("Nothing was changed:\n  " + "\n  ".join(problems))
    checked = validate(from_keywords(values), needs_env=False)
    result = config.updated({key: checked.get(key) for key in values})
    result._templates = {
        path: text for path, text in config._templates.items() if ".".join(map(str, path)) not in values
    }
    return result
