"""Checkpoints with random weights, made in this process."""

import io
from dataclasses import asdict

import torch

from asyncrl import Config
from asyncrl.algorithms import load_algorithm
from asyncrl.config.stored import to_yaml
from asyncrl.envs.describe import describe
from asyncrl.envs.spaces import Spaces
from asyncrl.learner.progress import Progress
from asyncrl.storage.checkpoints import Checkpoint


def algorithm_for(observation, action, algo="ppo", *, mask=None, seed=0, **model):
    description = {"observation": describe(observation, "observation"), "action": describe(action, "action")}
    spaces = Spaces({**description, "mask": mask})
    kind, config = load_algorithm(Config(env={"id": "x", "count": 2}, algo={"name": algo}, model=model))
    config = config.filled(kind.defaults(config, spaces))
    torch.manual_seed(seed)
    algorithm = kind(config, spaces, kind.build_model(config, spaces), lambda: None).eval()
    with torch.no_grad():  # a new policy ignores its input
        for parameter in algorithm.model.parameters():
            parameter.add_(torch.randn_like(parameter) / max(3, parameter[0].numel() ** 0.5))
    return algorithm


def saved(algorithm, path, steps=0):
    torch.save(algorithm.state_dict(), content := io.BytesIO())
    meta = {"config": to_yaml(algorithm.config), "spaces": algorithm.spaces.description}
    checkpoint = Checkpoint(path, {**meta, "progress": asdict(Progress(steps))}, content.getvalue())
    checkpoint.write()
    return checkpoint
