"""A `Config` as it is kept in run directories and checkpoints."""

from __future__ import annotations

import io
import sys
from typing import Any

from ruamel.yaml import YAML

from asyncrl.config.schema import Config
from asyncrl.config.templates import KeyPath, map_leaves, restore

#: Starts the text that stands in for a value which only exists inside the calling program.
UNSTORED = "<python "


def to_plain(config: Config) -> dict[str, Any]:
    """Settings that YAML can hold, with `${env:NAME}` unexpanded."""
    settings: dict[str, Any] = map_leaves(config.model_dump(warnings=False), _plain)
    return restore(settings, config._templates)


def to_yaml(config: Config) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 10_000
    yaml.dump(to_plain(config), text)
    return text.getvalue()


def _plain(path: KeyPath, value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str) or type(value).__module__ == "datetime":
        return value
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", type(value).__name__)
    names_code = "kwargs" not in path
    if names_code and module and module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    return f"{UNSTORED}{name.rpartition('.')[2].strip('<>')}>"
