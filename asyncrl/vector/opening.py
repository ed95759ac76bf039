"""From the user's arguments to a pool of envs."""

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium.vector import AutoresetMode

from asyncrl.collection.placement import with_env_count
from asyncrl.config.sources import Settings, Target, from_keywords, from_target, merge
from asyncrl.config.validate import validate
from asyncrl.context import Context
from asyncrl.errors import ConfigError
from asyncrl.vector.env import SupervisedVectorEnv
from asyncrl.vector.pool import Pool
from asyncrl.vector.records import Records

Envs = Target | Sequence[Callable[[], Any]]
Folder = str | os.PathLike[str]
_SECTIONS = ("env", "workers", "seed")


def make_vec(
    target: Envs,
    num_envs: int | None = None,
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    dir: Folder | None = None,
    **settings: Any,
) -> SupervisedVectorEnv:
    """A Gymnasium vector env whose envs run in supervised processes. A fault is a truncation with `info["fault"]`.

    `target` is an env id, a YAML file, a callable that builds the env, or a list with such a callable for each env.
    The other keywords are the config keys `env`, `workers` and `seed`. `dir` keeps faults and the envs' output.
    """
    try:
        mode = AutoresetMode(autoreset_mode)
    except ValueError:
        known = ", ".join(repr(mode.value) for mode in AutoresetMode)
        raise ConfigError(f"autoreset_mode is {autoreset_mode!r}, expected an AutoresetMode or {known}.") from None
    return SupervisedVectorEnv(open_pool(gather_settings(target, num_envs, settings), mode, dir))


def gather_settings(target: Envs, count: int | None, keywords: dict[str, Any]) -> Settings:
    given = from_keywords(keywords)
    if unknown := [key for key in given if key not in _SECTIONS]:
        raise ConfigError(
            f"A vector env has no setting {', '.join(unknown)}, only {', '.join(_SECTIONS)}. "
            'Arguments for the env itself go in env={"kwargs": {...}}.'
        )
    if isinstance(target, Sequence) and not isinstance(target, str):
        makers = list(target)
        if not all(map(callable, makers)) or count not in (None, len(makers)):
            raise ConfigError(f"The list of envs must hold {count or 'only'} functions, each of which builds one env.")
        return merge(merge({"env": {"id": _by_index(makers)}}, given), {"env": {"count": len(makers)}})
    return merge(merge(from_target(target), given), {} if count is None else {"env": {"count": count}})


def open_pool(settings: Settings, mode: AutoresetMode, folder: Folder | None) -> Pool:
    config = with_env_count(validate(settings))
    if config.env.vector:
        raise ConfigError("A vector env is made of single envs here. Leave env.vector off.")
    context = Context.create(config if config.seed is not None else config.updated({"seed": secrets.randbits(31)}), 0)
    context.recipe = replace(context.recipe, own_trainer=True)
    return Pool(context, mode, Records(context, None if folder is None else Path(folder).expanduser().absolute()))


def _by_index(makers: list[Callable[..., Any]]) -> Callable[..., Any]:
    def make(env_index: int, **kwargs: Any) -> Any:
        return makers[env_index](**kwargs)

    return make
