"""From plain settings to a `Config`, or to one error that lists every problem."""

import reprlib
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from asyncrl.config.algorithms import BUILT_IN, AlgoConfig, settings_for
from asyncrl.config.reading import take_places
from asyncrl.config.schema import Config
from asyncrl.config.secrets import MASK
from asyncrl.config.stored import UNSTORED, as_settings
from asyncrl.config.templates import KeyPath, expand, map_leaves
from asyncrl.errors import ConfigError
from asyncrl.references import suggest


def validate(settings: dict[str, Any], *, needs_env: bool = True) -> Config:
    """Without `needs_env` the settings may name no env, and `env.id` is then None."""
    if not needs_env:
        settings = {**settings, "env": {"id": None, **settings.get("env", {})}}
    places: dict[KeyPath, str] = {}
    try:
        expanded, templates, unset = expand(take_places(settings, places))
    except RecursionError:
        raise ConfigError("The settings contain themselves.") from None
    problems = {path: f"the environment variable {name} is not set" for path, name in unset.items()}

    def find_unstored(path: KeyPath, value: Any) -> None:
        if isinstance(value, str) and value.startswith(UNSTORED):
            problems[path] = f"was {value}, which no file can hold; pass it again"
        elif isinstance(value, str) and MASK in value:
            problems[path] = "holds a secret, which checkpoints leave out; pass it again"

    map_leaves(expanded, find_unstored)
    try:
        config = Config.model_validate(expanded)
        if needs_env and config.env.id is None:
            problems["env", "id"] = "is needed, such as `env: {id: CartPole-v1}`"
    except ValidationError as error:
        algo = expanded.get("algo")
        section = settings_for(algo.get("name", "ppo") if isinstance(algo, dict) else "ppo")
        problems = _problems(error.errors(), expanded, section, templates) | problems
    if problems:
        raise _refusal(
            {path: f"{text} ({places[path]})" if path in places else text for path, text in problems.items()}
        )
    config._templates = templates
    return config


def validate_algo(config: Config, section: type[AlgoConfig]) -> Config:
    """Check `algo` against the settings class of the user's own algorithm."""
    given = as_settings(config.algo, only_given=True)
    try:
        return config.updated({"algo": section.model_validate(given)})
    except ValidationError as error:
        errors: list[ErrorDetails] = [{**details, "loc": ("algo", *details["loc"])} for details in error.errors()]
        raise _refusal(_problems(errors, {"algo": given}, section, config._templates)) from None


def _problems(
    errors: list[ErrorDetails], settings: dict[str, Any], algo: type[AlgoConfig], templates: dict[KeyPath, str]
) -> dict[KeyPath, str]:
    problems: dict[KeyPath, str] = {}
    keys = known_keys() | known_keys(algo, "algo.")
    for details in errors:
        path = _path(details, settings)
        # A value that fits no member of a union fails once per member; the first says the most.
        problems.setdefault(path, _explain(details, path, keys, templates))
    return problems


def _refusal(problems: dict[KeyPath, str]) -> ConfigError:
    lines = [f"{_dotted(path)}: {text}" if path else text for path, text in problems.items()]
    return ConfigError("The settings cannot be used:\n  " + "\n  ".join(lines))


def known_keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its pydantic field."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys |= known_keys(field.annotation, f"{prefix}{name}.")
    return keys


def _path(details: ErrorDetails, settings: Any) -> KeyPath:
    """The error's location, less the names of union members that pydantic adds to it."""
    if details["type"] == "missing":
        return details["loc"]
    path: KeyPath = ()
    for key in details["loc"]:
        if (isinstance(settings, dict) and key in settings) or isinstance(key, int):
            path, settings = (*path, key), settings[key]
        elif not isinstance(settings, list):  # the place of an item follows the name of its list's type
            break
    return path


def _explain(details: ErrorDetails, path: KeyPath, keys: dict[str, Any], templates: dict[KeyPath, str]) -> str:
    key = _dotted(path)
    if details["type"] == "extra_forbidden":
        if key in keys:
            return "in a file, nest the key under its section, with no dot"
        if owners := [name for name, (_, section) in BUILT_IN.items() if key in known_keys(section, "algo.")]:
            return f"is a setting of {' and '.join(owners)} only"
        namesakes = [known for known in keys if known.rpartition(".")[2] == path[-1]]
        return "no such key." + (f" Did you mean {' or '.join(namesakes)}?" if namesakes else suggest(key, keys))
    if details["type"] == "missing":
        return "is needed" + (", such as `env: {id: CartPole-v1}`" if path[0] == "env" else "")
    if not path:
        return details["msg"].removeprefix("Value error, ")
    if details["type"] == "model_type":
        wanted = "should hold `key: value` settings"
    else:
        wanted = details["msg"].removeprefix("Value error, ").replace("Input", "input").removeprefix("input ")
    if key in keys and keys[key].default == "auto" and "auto" not in wanted:
        wanted += ", or auto"
    return f"{wanted}; got {reprlib.repr(templates.get(path, details['input']))}"


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
