"""What a checkpoint was trained on, and whether its scores still count."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asyncrl.config.changes import changes, flatten
from asyncrl.config.sources import from_text
from asyncrl.context import Context
from asyncrl.storage.origin import Origin

Meta = dict[str, Any]


def origin_of(context: Context, run_dir: Path) -> dict[str, Any]:
    return asdict(Origin(str(run_dir.resolve()), context.cwd, list(context.recipe.code.folders)))


def code_of(context: Context) -> dict[str, Any]:
    """What a checkpoint records of the user's code."""
    code = context.recipe.code
    record: Meta = {"env": [*code.env_digests.values()], "model": [*code.model_digests.values()]}
    if context.evaluation:
        record["evaluation"] = {"env": [*code.eval_digests.values()], "objects": context.evaluation.objects}
    return {**record, "objects": context.objects}


def as_evaluated(meta: Meta) -> Meta:
    """The record with the code of the evaluation's env in place of the training env's."""
    return {**meta, "code": meta["code"] | meta["code"].get("evaluation", {})} if "code" in meta else meta


def code_changes(meta: Meta, context: Context) -> list[str]:
    """A sentence for each part of the user's code that is not as the checkpoint knew it."""
    model = _edited_files(meta, "model", context.recipe.code.model_digests)
    return list(dict.fromkeys(_env_code_changes(meta, context) + _eval_code_changes(meta, context) + model))


def _edited_files(meta: Meta, part: str, digests: dict[str, str]) -> list[str]:
    if "code" not in meta:  # format 1 does not say
        return []
    return [f"the code in {path} has changed" for path, digest in digests.items() if digest not in meta["code"][part]]


def _env_code_changes(meta: Meta, context: Context) -> list[str]:
    return _edited_files(meta, "env", context.recipe.code.env_digests) + _other_objects(meta, context.objects)


def _eval_code_changes(meta: Meta, context: Context) -> list[str]:
    if context.evaluation is None or "evaluation" not in meta.get("code", {}):
        return []
    meta = as_evaluated(meta)
    edited = _edited_files(meta, "env", context.recipe.code.eval_digests)
    return edited + _other_objects(meta, context.evaluation.objects)


def _other_objects(meta: Meta, objects: str | None) -> list[str]:
    before = meta.get("code", {}).get("objects")
    if before and objects and before != objects:
        return ["a function, an object or an environment variable in the env's settings has changed"]
    return []


def stranded_paths(meta: Meta, context: Context) -> list[str]:
    """A sentence for each argument of the env that named a file from the working directory of that time."""
    if (before := meta.get("origin", {}).get("cwd")) in (None, context.cwd):
        return []
    config = context.config
    arguments = flatten(config.env.kwargs, "env.kwargs.") | flatten(config.eval.env.kwargs, "eval.env.kwargs.")
    return [
        f"{key} is a relative path. It started from {before}, and now starts from {context.cwd}."
        for key, value in arguments.items()
        if isinstance(value, str) and value and not Path(value).anchor and os.path.exists(Path(before, value))  # noqa: PTH110
    ]


def setting_changes(meta: Meta, settings: dict[str, Any]) -> dict[str, str]:
    return changes(from_text(meta["config"]), settings)


def is_other_evaluation(meta: Meta, context: Context, settings: dict[str, Any]) -> bool:
    """Whether evaluation measures otherwise than it did for the checkpoint, even if the training env is the same."""
    keys = set(setting_changes(meta, settings)) - {"eval.env.count"}
    if any(key.startswith(("eval.env.", "eval.max_episode_steps")) for key in keys):
        return True
    return context.config.eval.every_steps is None or bool(_eval_code_changes(meta, context))


def is_other_env(meta: Meta, context: Context, settings: dict[str, Any]) -> bool:
    """Whether the checkpoint's returns were earned on another env than that of `settings`, which are as stored."""
    keys = setting_changes(meta, settings)
    if any(key.startswith(("env.id", "env.kwargs.", "env.wrappers", "env.max_episode_steps")) for key in keys):
        return True
    return "env.vector" in keys or bool(_env_code_changes(meta, context))
