"""Where settings come from: a TARGET, a YAML file, `key=value` words. Each gives a plain nested dict."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeGuard

from pydantic import BaseModel

from asyncrl.config.reading import read, read_file
from asyncrl.config.schema import Config
from asyncrl.config.stored import as_settings
from asyncrl.config.templates import restore
from asyncrl.errors import ConfigError
from asyncrl.references import anchor

Settings = dict[str, Any]
Target = str | Path | Callable[..., Any] | Config


def from_target(target: Target) -> Settings:
    if isinstance(target, Config):
        return anchored(restore(as_settings(target, only_given=True), target._templates), Path.cwd())
    if callable(target):
        return {"env": {"id": target}}
    if not isinstance(target, str | Path):
        raise ConfigError(
            f"The target is a {type(target).__name__} object. Each worker builds its own envs, so pass an env id, "
            "a YAML file, a class or a function, such as `lambda: MyEnv()`."
        )
    path = Path(target).expanduser()
    if path.suffix == ".py":
        raise ConfigError(f"Name the env's class or factory too: {target}:MyEnv")
    if path.suffix.lower() in (".yaml", ".yml") or path.is_file():
        return from_file(path)
    return anchored({"env": {"id": str(target)}}, Path.cwd())


def from_file(path: Path, *, limited: bool = True) -> Settings:
    settings = read_file(path, limited=limited)
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} must hold settings, such as `env: {{id: CartPole-v1}}`.")
    return anchored(settings, path.parent)


def from_text(text: str) -> Settings:
    """Settings that asyncrl itself has stored."""
    settings: Settings = read(text, "The stored settings", limited=False)
    return settings


def from_words(words: Iterable[str]) -> Settings:
    settings: Settings = {}
    for word in words:
        settings = merge(settings, nest(*split_word(word)))
    return anchored(settings, Path.cwd())


def split_word(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    if not equals or not all(key.split(".")):
        raise ConfigError(f"{word!r} is not a setting. Write key=value, such as algo.lr=3e-4.")
    return key, read(text, f"The value of {key}", key=key)


def from_keywords(keywords: Mapping[str, Any]) -> Settings:
    """Keys may be dotted, as on the command line."""
    settings: Settings = {}
    for key, value in keywords.items():
        plain = as_settings(value, only_given=True) if isinstance(value, BaseModel) else value
        settings = merge(settings, anchored(nest(key, plain), Path.cwd()))
    return settings


def nest(key: str, value: Any) -> Settings:
    first, _, rest = key.partition(".")
    return {first: nest(rest, value) if rest else value}


def merge(base: Settings, top: Settings) -> Settings:
    merged = dict(base)
    for key, value in top.items():
        if isinstance(below := merged.get(key), dict) and isinstance(value, dict):
            value = merge(below, value)
        else:
            merged.pop(key, None)  # with it goes the line that the key was written on
        merged[key] = value
    return merged


def anchored(settings: Settings, folder: Path) -> Settings:
    """Spell out the short forms, and make references to files absolute, starting from `folder`."""

    def absolute(value: Any) -> Any:
        return anchor(value, folder) if isinstance(value, str) and not value.startswith("${") else value

    # A heading with nothing under it, as when its keys are commented out, sets nothing.
    sections = {name for name, field in Config.model_fields.items() if field.description is None}
    settings = {key: value for key, value in settings.items() if value is not None or key not in sections}
    if isinstance(source := settings.get("init_from"), str | os.PathLike) and source and "${" not in str(source):
        settings["init_from"] = _run_path(Path(source).expanduser(), folder)
    settings = _map_fixed(settings, lambda player: fixed_player(player, folder))
    return map_code(_map_envs(settings, _spelled_out), absolute)


def fixed_player(player: Any, folder: Path) -> Any:
    """A value of `agents.fixed`, made to mean the same from any working directory."""
    if not isinstance(player, str | os.PathLike) or player == "random" or "${" in str(player):
        return player
    return anchor(str(player), folder) if names_code(str(player)) else _run_path(Path(player).expanduser(), folder)


def names_code(text: str) -> bool:
    """Whether it is `module:name` or `file.py:name`, and not a path."""
    return re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", text) is not None


def names_run(player: Any) -> TypeGuard[str]:
    """Whether a value of `agents.fixed` is a run directory or a checkpoint."""
    return isinstance(player, str) and player != "random" and not names_code(player)


def map_code(settings: Settings, change: Callable[[Any], Any]) -> Settings:
    """The settings with `change` applied to each value that names the user's code."""

    def named(section: Any, key: str = "id") -> Any:
        return {**section, key: change(section[key])} if isinstance(section, dict) and key in section else section

    def in_env(env: Any) -> Any:
        if isinstance(env, dict) and isinstance(wrappers := env.get("wrappers"), list):
            env = {**env, "wrappers": [named(each) if isinstance(each, dict) else change(each) for each in wrappers]}
        return named(env)

    settings = _map_envs(settings, in_env)
    settings = _map_fixed(settings, lambda player: change(player) if names_code(str(player)) else player)
    for section, key in (("model", "encoder"), ("algo", "name")):
        if section in settings:
            settings[section] = named(settings[section], key)
    return settings


def _map_envs(settings: Settings, change: Callable[[Any], Any]) -> Settings:
    """A copy with `change` applied to `env` and to `eval.env`."""
    settings = dict(settings)
    if "env" in settings:
        settings["env"] = change(settings["env"])
    if isinstance(section := settings.get("eval"), dict) and "env" in section:
        settings["eval"] = {**section, "env": change(section["env"])}
    return settings


def _map_fixed(settings: Settings, change: Callable[[Any], Any]) -> Settings:
    if isinstance(agents := settings.get("agents"), dict) and isinstance(fixed := agents.get("fixed"), dict):
        return {**settings, "agents": {**agents, "fixed": {key: change(player) for key, player in fixed.items()}}}
    return settings


def _spelled_out(env: Any) -> Any:
    if isinstance(env, str) or callable(env):
        return {"id": env}
    if isinstance(env, dict):
        return {key: value for key, value in env.items() if value is not None or key not in ("kwargs", "wrappers")}
    return env


def _run_path(path: Path, folder: Path) -> str:
    """Runs are made under the working directory, so that is looked in before the folder of the settings' file."""
    return str((folder / path if not path.exists() and (folder / path).exists() else path).absolute())
