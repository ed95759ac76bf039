"""A `Config` as it is kept in run directories and checkpoints."""

import datetime
import io
import os
from enum import Enum
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from asyncrl.config.reading import MISLEADING, TUPLE
from asyncrl.config.schema import AgentsConfig, Config, EvalEnvConfig
from asyncrl.config.secrets import SHORTEST_SECRET, masked
from asyncrl.config.templates import KeyPath, map_leaves, restore, variables_in
from asyncrl.usercode.fingerprint import fingerprint, importable_name

#: Starts the text that stands in for a value which only exists inside the calling program.
UNSTORED = "<python "


class _Representer(SafeRepresenter):
    def represent_tuple(self, value: tuple[Any, ...]) -> Any:
        return self.represent_sequence(TUPLE, value, flow_style=True)

    def represent_text(self, value: str) -> Any:
        # Only double quotes keep every character as it is.
        quoted = value in MISLEADING or value in ("<<", "=") or not value.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", value, style='"' if quoted else None)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Representer.add_representer(tuple, _Representer.represent_tuple)
_Representer.add_representer(str, _Representer.represent_text)


def as_settings(section: BaseModel, *, only_given: bool = False) -> dict[str, Any]:
    """Nested dicts that hold the user's values themselves. pydantic's dump would turn a dataclass into a dict."""

    def unfold(name: str, value: Any) -> Any:
        if name == "wrappers":
            return [as_settings(wrapper, only_given=only_given) for wrapper in value]
        return as_settings(value, only_given=only_given) if isinstance(value, BaseModel) else value

    whole = not (only_given or isinstance(section, EvalEnvConfig))
    return {name: unfold(name, value) for name, value in section if whole or name in section.model_fields_set}


def to_plain(config: Config, *, with_secrets: bool = False) -> dict[str, Any]:
    """Settings that YAML gives back as they are, with `${env:NAME}` unexpanded."""
    settings = restore(_storable(as_settings(config), (), []), config._templates)
    if config.agents == AgentsConfig():  # a run with one agent has no use for them
        del settings["agents"]
    return settings if with_secrets else map_leaves(settings, masked)


def to_yaml(config: Config, *, with_secrets: bool = False) -> str:
    return dump(to_plain(config, with_secrets=with_secrets))


def dump(settings: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 1 << 30
    yaml.dump(settings, text)
    return text.getvalue()


def env_objects(config: Config) -> str | None:
    """A fingerprint of what the stored settings do not say about the env: Python objects, and variables' values."""
    unstored: list[Any] = []
    _storable(as_settings(config.env), ("env",), unstored)
    names = [name for path, text in config._templates.items() if path[0] == "env" for name in variables_in(text)]
    # A longer value may be a secret, which even a fingerprint would help to guess.
    unstored += [value for name in sorted(names) if len(value := os.environ.get(name, "")) < SHORTEST_SECRET]
    return fingerprint(unstored) if unstored else None


def _storable(value: Any, path: KeyPath, unstored: list[Any]) -> Any:
    """`value`, with a stand-in for each part that would not come back equal. Those parts go into `unstored`."""
    if type(value) is dict and all(map(_is_scalar, value)):
        return {key: _storable(below, (*path, key), unstored) for key, below in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_storable(below, (*path, i), unstored) for i, below in enumerate(value))
    if _is_scalar(value):
        return value
    if path[0] == "algo" and isinstance(value, Enum | PurePath):  # the algorithm's `Settings` converts it back
        return _storable(value.value, path, unstored) if isinstance(value, Enum) else str(value)
    if "kwargs" not in path and (name := importable_name(value)):
        return name
    unstored.append(value)
    name = getattr(value, "__qualname__", type(value).__name__)
    return f"{UNSTORED}{name.rpartition('.')[2].strip('<>')}>"


def _is_scalar(value: Any) -> bool:
    if type(value) is datetime.datetime:  # YAML keeps an offset, but not a zone's rules
        return not value.fold and (value.tzinfo is None or type(value.tzinfo) is datetime.timezone)
    return value is None or type(value) in (bool, int, float, str, datetime.date)
