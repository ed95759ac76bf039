"""Putting a checkpoint's tensors into an algorithm: all of them to resume, or what was learned to start a new run."""

from collections.abc import Mapping
from typing import Any

import torch

from asyncrl.algorithms import Algorithm
from asyncrl.algorithms.optimizer import Optimizer
from asyncrl.config.sources import from_text
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ConfigError
from asyncrl.models.normalizer import Standardizer
from asyncrl.models.zoom import Zoom
from asyncrl.policy.saved import read_tensors
from asyncrl.policy.upgrade import upgraded
from asyncrl.storage.checkpoints import Checkpoint

#: Inherited observation statistics weigh at least as much as this many batches, so that no one batch moves them far.
_LEAST_BATCHES = 100


def require_spaces(spaces: Spaces, checkpoint: Checkpoint, whose: str) -> None:
    if differences := spaces.differences(Spaces(checkpoint.meta["spaces"])):
        raise ConfigError(f"The env's spaces differ from those of {whose}: {differences}.")


def restore(algorithm: Algorithm[Any, Any], checkpoint: Checkpoint) -> None:
    saved = upgraded(read_tensors(checkpoint), algorithm.state_dict())
    model, stored = algorithm.config.model, from_text(checkpoint.meta["config"])["model"]
    # These two change what the weights mean, and may leave their shapes alone.
    ours = {"critic_only": sorted(model.critic_only), **_shapes(algorithm.state_dict()), "activation": model.activation}
    theirs = {"critic_only": sorted(stored.get("critic_only", [])), "activation": stored["activation"]}
    if misfit := _first_misfit(ours, theirs | _shapes(saved)):
        raise ConfigError(
            f"The model settings do not fit the run being resumed: {misfit}. Keep the model.* settings, or start a "
            "new run."
        )
    algorithm.load_state_dict(saved)


def inherit(algorithm: Algorithm[Any, Any], source: Checkpoint) -> None:
    """Take the networks and the normalisers. The optimisers stay new, as does whatever only this algorithm has."""
    config, fresh = algorithm.config, algorithm.state_dict()
    saved = upgraded(read_tensors(source), fresh)
    if misfit := _first_misfit(_shapes(fresh, "model."), _shapes(saved, "model.")):
        trained_by = from_text(source.meta["config"])["algo"]["name"]
        advice = "Use the same model.encoder."
        if trained_by != config.algo.name:
            advice = f"Set algo.name={trained_by}. Of the built-in algorithms, only ppo, impala and a2c share a model."
        raise ConfigError(f"init_from: the {trained_by} weights in {source.path} do not fit: {misfit}. {advice}")
    optimizers = tuple(f"{name}." for name, module in algorithm.named_modules() if isinstance(module, Optimizer))
    learned = {
        name: tensor
        for name, tensor in saved.items()
        if not name.startswith(optimizers) and name in fresh and fresh[name].shape == tensor.shape
    }
    algorithm.load_state_dict(fresh | learned)
    for module in algorithm.model.modules():
        if isinstance(module, Standardizer) and module.count:
            rows_per_step = max(1, round(int(module.count) / max(source.steps, 1)))  # a grid has one for each cell
            module.count.clamp_(min=_LEAST_BATCHES * config.env.count * config.algo.rollout_steps * rows_per_step)
        elif isinstance(module, Zoom) and source.steps:
            module.batches_left.zero_()


def _shapes(tensors: Mapping[str, torch.Tensor], prefix: str = "") -> dict[str, object]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items() if name.startswith(prefix)}


def _first_misfit(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    for name in [*ours, *theirs]:
        if ours.get(name) != theirs.get(name):
            return f"{name} would be {ours.get(name, 'absent')}, and was saved as {theirs.get(name, 'absent')}"
    return None
