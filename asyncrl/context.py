"""What all the parts of one run share."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cloudpickle

from asyncrl.config import Config
from asyncrl.config.evaluation import evaluation_config
from asyncrl.config.schema import EvalEnvConfig
from asyncrl.config.secrets import Redactor, secret_values
from asyncrl.config.stored import as_settings, env_objects
from asyncrl.config.templates import restore
from asyncrl.errors import ConfigError, Fault
from asyncrl.process.children import Children
from asyncrl.process.system import cpu_count
from asyncrl.recipe import EnvRecipe
from asyncrl.seeds import Seeds
from asyncrl.telemetry.events import Events
from asyncrl.telemetry.infos import last_step_keys
from asyncrl.usercode.gathering import take_snapshot


@dataclass(frozen=True)
class Share:
    """A run's part of a machine that it shares with other runs."""

    cores: int
    first_env_index: int


@dataclass(frozen=True)
class PackedEnv:
    """The part of a recipe that the keys under `env` decide, and a fingerprint of what no file holds of them."""

    payload: bytes
    unexpanded: bytes | None
    max_episode_steps: int | None
    vector: bool
    objects: str | None

    @classmethod
    def of(cls, config: Config) -> PackedEnv:
        env = config.env
        source: object = env.id
        # An id that only the calling program has registered travels as its spec.
        if isinstance(source, str) and "gymnasium" in sys.modules:
            source = getattr(sys.modules["gymnasium"], "registry", {}).get(source, source)
        try:
            payload = cloudpickle.dumps((source, env.kwargs, [(each.id, each.kwargs) for each in env.wrappers]))
        except Exception as error:
            raise ConfigError(
                f"The env cannot be sent to a worker process: {error}. Open connections, locks and files inside the "
                "env's constructor, and not in what it or its arguments refer to."
            ) from error
        unexpanded = None
        arguments = [env.kwargs, *(each.kwargs for each in env.wrappers)]
        if any(path[0] == "env" for path in config._templates) or secret_values(arguments, ("kwargs",)):
            given = restore({"env": as_settings(env)}, config._templates)["env"]
            wrappers = [(wrapper["id"], wrapper["kwargs"]) for wrapper in given["wrappers"]]
            unexpanded = cloudpickle.dumps((source, given["kwargs"], wrappers))
        return cls(payload, unexpanded, env.max_episode_steps, env.vector, env_objects(config))

    def put_into(self, recipe: EnvRecipe) -> EnvRecipe:
        recipe = replace(recipe, payload=self.payload, unexpanded=self.unexpanded)
        return replace(recipe, max_episode_steps=self.max_episode_steps, vector=self.vector)


@dataclass
class Context:
    """`config` is replaced as `auto` settings are resolved, so read it when it is needed and keep no copy."""

    config: Config
    recipe: EnvRecipe
    seeds: Seeds
    cores: int
    children: Children
    events: Events
    #: The working directory at the start, and a fingerprint of what the env's stored settings leave out.
    cwd: str = ""
    objects: str | None = None
    #: Set if `eval.env` makes the evaluation's env another than the training's.
    evaluation: PackedEnv | None = None
    #: Stores a fault's journal, and returns the fault with the command that repeats it. None on a cluster's node.
    keep_fault: Callable[[Fault, Context], Fault] | None = None

    @property
    def evaluation_recipe(self) -> EnvRecipe:
        return self.evaluation.put_into(self.recipe) if self.evaluation else self.recipe

    @property
    def model_config(self) -> Config:
        """The config without the env, whose code and arguments must be unpickled only where envs live."""
        config = self.config.updated(
            {"env.id": None, "env.kwargs": {}, "env.wrappers": [], "eval.env": EvalEnvConfig()}
        )
        config._code = self.recipe.code
        return config

    def store_fault(self, fault: Fault) -> Fault:
        return self.keep_fault(fault, self) if self.keep_fault and fault.journal else fault

    def within(self, share: Share) -> Context:
        return replace(self, cores=share.cores, recipe=replace(self.recipe, first_index=share.first_env_index))

    @classmethod
    def create(cls, config: Config, invocation: int, folders: Sequence[str] = ()) -> Context:
        """Blocks, while it reads the user's code and counts the cores. Modules are also looked for in `folders`."""
        seeds, events = Seeds(config.seed or 0, (invocation,)), Events(Redactor(config))
        env, own = PackedEnv.of(config), evaluation_config(config)
        evaluation = PackedEnv.of(own) if own else None
        model = cloudpickle.dumps((config.algo.name, config.model.encoder, *config.agents.fixed.values()))
        code = take_snapshot(env.payload, model, folders, evaluation.payload if evaluation else None)
        last, summed = last_step_keys(config.log.info_keys), tuple(config.log.info_sums)
        recipe = env.put_into(EnvRecipe(b"", None, last, code=code, info_sums=summed))
        return cls(config, recipe, seeds, cpu_count(), Children(), events, str(Path.cwd()), env.objects, evaluation)


class SetOnce[T]:
    """A value that start-up settles once, and that any number of tasks may wait for."""

    def __init__(self) -> None:
        self.value: T | None = None
        self._settled = asyncio.Event()

    def settle(self, value: T) -> None:
        if self.value is None:
            self.value = value
            self._settled.set()

    async def get(self) -> T:
        await self._settled.wait()
        assert self.value is not None
        return self.value
