"""The checkpoint that `init_from` names, and the model settings that come with it. All of it blocks."""

from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.schema import ModelConfig
from asyncrl.config.sources import from_text
from asyncrl.errors import CheckpointError, ConfigError
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint


def starting_point(config: Config) -> tuple[Config, Checkpoint | None]:
    """The checkpoint to start from, and the config with its model settings wherever the user gave none."""
    if config.init_from is None:
        return config, None
    try:
        source, damaged = checkpoints.find(Path(config.init_from))
    except CheckpointError as error:
        raise ConfigError(f"init_from: {error}") from None
    if damaged:
        problem = next(iter(damaged.values()))
        raise ConfigError(f"init_from: {problem}. The one before it loads: init_from={source.path}")
    saved = {"network": "plain", "grid_cnn": "small"} | from_text(source.meta["config"])["model"]  # as in format 1
    # An encoder is code, and none is imported on a checkpoint's word alone.
    encoder = saved.pop("encoder")
    theirs, ours, problems = ModelConfig.model_validate(saved), config.model, []
    if (encoder is None) != (ours.encoder is None):
        problems.append(f"model.encoder was {encoder}; give it again" if encoder else "model.encoder was not set")
    inherited = {}
    for key, value in theirs:
        if key == "encoder":
            continue
        if key in ours.model_fields_set and not config.is_auto(f"model.{key}") and getattr(ours, key) != value:
            problems.append(f"model.{key} is {getattr(ours, key)}, and was {value}; leave it out to keep that")
        inherited[f"model.{key}"] = value
    if problems:
        raise ConfigError(f"init_from: the weights in {source.path} do not fit:\n  " + "\n  ".join(problems))
    return config.updated(inherited), source
