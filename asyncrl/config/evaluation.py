"""The env that evaluation plays on: `eval.env`, laid over `env`."""

from asyncrl.config.schema import Config
from asyncrl.config.sources import Settings, merge
from asyncrl.config.stored import as_settings
from asyncrl.config.templates import restore
from asyncrl.config.validate import validate
from asyncrl.errors import ConfigError


def laid_over(settings: Settings) -> Settings:
    """The settings with the keys of `eval.env` moved into `env`. Only its `count` stays where it is."""
    section = settings.get("eval")
    if not isinstance(section, dict) or not isinstance(own := section.get("env"), dict):
        return settings
    moved = {key: value for key, value in own.items() if key != "count"}
    kept = {key: value for key, value in own.items() if key == "count"}
    return {**merge(settings, {"env": moved}), "eval": {**section, "env": kept}}


def evaluation_config(config: Config) -> Config | None:
    """Settings whose `env` is the evaluation's, or None if that is the training env."""
    if not config.eval.env.model_fields_set - {"count"}:
        return None
    settings = restore({"env": as_settings(config.env), "eval": as_settings(config.eval)}, config._templates)
    try:
        return validate(laid_over(settings))
    except ConfigError as error:
        raise ConfigError(f"With eval.env laid over env: {error}") from None
