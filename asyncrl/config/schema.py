"""Every setting, with its type, default and meaning."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from asyncrl.config.algorithms import BUILT_IN, AlgoConfig, PPOConfig, settings_for
from asyncrl.config.fields import AUTO, Auto, Code, Count, Fraction, Number, Positive, Section, Weight, Whole
from asyncrl.usercode.snapshot import Snapshot

MOST_ENVS = 65_536
MOST_WORKERS = 1024


def _listed(value: Any) -> Any:
    return {"id": value} if isinstance(value, str) or callable(value) else value


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _by_name(value: Any) -> Any:
    return settings_for(value.get("name", "ppo")).model_validate(value) if isinstance(value, dict) else value


def _ray_address(address: str) -> str:
    if not re.fullmatch(r"auto|[^/\s]+:\d+", address):  # given "local", Ray would start a cluster of its own
        raise ValueError("should be auto, or the host:port of a running Ray head")
    return address


class WrapperConfig(Section):
    id: Code = Field(description="A callable that takes the env and returns the wrapped one.")
    kwargs: dict[str, Any] = Field(default={}, description="Its further arguments.")


class EnvConfig(Section):
    #: None only in settings that describe a model alone.
    id: Code | None = Field(
        description="A Gymnasium id, `module:EnvId`, `module:callable` or `path/to/file.py:callable`."
    )
    kwargs: dict[str, Any] = Field(default={}, description="Arguments for the env's constructor.")
    wrappers: list[Annotated[WrapperConfig, BeforeValidator(_listed)]] = Field(
        default=[], description="Wrappers, innermost first. Each is a callable, or `{id: callable, kwargs: {...}}`."
    )
    count: Annotated[Count, Field(le=MOST_ENVS)] | Auto = Field(
        default=AUTO, description="Training envs alive at once. `auto` is 16, or `workers.count` if that is more."
    )
    max_episode_steps: Count | None = Field(
        default=None, description="Truncate episodes here. It replaces a registered id's limit."
    )
    vector: bool = Field(default=False, description="Step each worker's envs through the env's own vector form.")


class WorkersConfig(Section):
    count: Annotated[Count, Field(le=MOST_WORKERS)] | Auto = Field(
        default=AUTO, description="Env processes. `auto` follows the measured step time and the cores."
    )
    inference: Literal["local", "central"] | Auto = Field(
        default=AUTO, description="Where the policy runs: a copy in each worker, or one batching server."
    )
    start_timeout_s: Positive = Field(default=600, description="Deadline for building one env.")
    reset_timeout_s: Positive = Field(default=300, description="Deadline for one `reset`.")
    step_timeout_s: Positive = Field(default=60, description="Deadline for one `step`.")
    outage_timeout_s: Positive = Field(
        default=1800, description="How long envs that once worked may all stay down before the run fails."
    )
    max_restarts: Whole | None = Field(
        default=None, description="Per worker within the window. Null is no limit; 0 ends the run at the first fault."
    )
    restart_window_s: Positive = Field(default=300, description="The window for `max_restarts`.")
    restart_backoff_s: Weight = Field(
        default=10, description="The longest pause between tries to rebuild an env that is down; at most 30 counts."
    )
    max_memory_mb: Positive | None = Field(
        default=None, description="Recycle a worker that holds more, counting the processes that it started."
    )


class ModelConfig(Section):
    network: Literal["plain", "residual"] | Auto = Field(
        default=AUTO, description="What follows the encoder: layers, or normalised residual blocks."
    )
    hidden: list[Count] | Auto = Field(default=AUTO, description="The widths of those layers or blocks.")
    activation: Literal["tanh", "relu"] | Auto = Field(default=AUTO, description="Their activation.")
    memory: Literal["none", "lstm", "gru"] = Field(default="none", description="A recurrent layer after the encoder.")
    memory_size: Count = Field(default=64, description="Its width.")
    feed_previous: bool = Field(default=False, description="Also give the memory the last action and reward.")
    cnn: Literal["nature", "impala"] = Field(default="nature", description="The network for pictures.")
    grid_cnn: Literal["small", "wide"] | Auto = Field(
        default=AUTO,
        description="The network for grids. `auto`: `wide` in a [duel](agents.md#self-play), else `small`.",
    )
    encoder: Code | None = Field(
        default=None, description="`callable(observation_space)` returning your own `nn.Module`."
    )
    normalize_observations: bool = Field(default=True, description="Standardise numeric fields by running statistics.")
    initial_log_std: Number = Field(default=0.0, description="Starting noise of Box actions, on a scale of -1 to 1.")
    critic_only: list[str] = Field(
        default=[], description="Keys of a Dict observation that only the critic sees. Acting does not ask for them."
    )


class AgentsConfig(Section):
    """Only for PettingZoo envs. A pattern is an agent's name, in which `*` stands for anything."""

    policies: dict[str, Annotated[list[str], BeforeValidator(_one_or_more)]] | Auto = Field(
        default=AUTO,
        description="With [several agents](agents.md): `{name: [patterns]}`. `auto` groups them by spaces and name.",
    )
    critic: Literal["own", "central"] | Auto = Field(
        default=AUTO, description="`central` also shows critics the env's `state()`, or else all observations."
    )
    self_play: Fraction | Auto = Field(
        default=AUTO, description="The share of games against earlier versions. `auto` is 0.2 in a zero-sum duel."
    )
    fixed: dict[str, Code] = Field(
        default={}, description="Agents that do not learn: `{pattern: random, a run directory or file.py:callable}`."
    )


class LearnerConfig(Section):
    device: str = Field(
        default=AUTO, pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="`auto`, `cpu`, `cuda`, `cuda:N` or `mps`."
    )
    compile: bool | Literal["background"] = Field(
        default="background",
        description="Compile the gradient step. `background`: on a CPU, if the run is long enough. `true`: at once.",
    )
    precision: Literal["float32", "tf32", "bfloat16"] = Field(
        default="float32", description="`tf32` is for CUDA. `bfloat16` applies to the CNN for pictures, and implies it."
    )
    timeout_s: Positive = Field(default=300, description="Deadline with work in hand and no gradient step finished.")
    max_restarts: Whole = Field(default=3, description="Restarts of the learner, and of the inference server.")


class CheckpointConfig(Section):
    every_s: Positive = Field(default=60, description="Seconds between checkpoints.")
    keep: Count = Field(default=3, description="How many are kept, besides the best and those that were requested.")
    replay: bool = Field(
        default=True, description="Also save [the replay](algorithms.md#saving-the-replay) of `dqn` and `sac`."
    )


class EvalEnvConfig(Section):
    """Only the keys that are given are laid over `env`, so only those are ever written out."""

    id: Code | None = Field(default=None, description="The env to evaluate on, in place of `env.id`.")
    kwargs: dict[str, Any] = Field(default={}, description="Laid over `env.kwargs`, key by key.")
    wrappers: list[Annotated[WrapperConfig, BeforeValidator(_listed)]] | None = Field(
        default=None, description="In place of `env.wrappers`."
    )
    count: Annotated[Count, Field(le=MOST_WORKERS)] = Field(
        default=1, description="Episodes played side by side. Each takes an env and a process with the policy."
    )
    max_episode_steps: Count | None = Field(default=None, description="In place of `env.max_episode_steps`.")
    vector: bool | None = Field(default=None, description="In place of `env.vector`.")

    @model_serializer(mode="wrap")
    def _only_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


def _overlay(value: Any) -> Any:
    """Null leaves a key as it is under `env`, except where it has a meaning of its own."""
    if not isinstance(value := _listed(value), dict):
        return {} if value is None else value
    return {key: given for key, given in value.items() if given is not None or key == "max_episode_steps"}


class EvalConfig(Section):
    every_steps: Count | None = Field(
        default=None, description="Evaluate this often during training, and choose the best checkpoint by that."
    )
    episodes: Count = Field(default=10, description="Episodes per evaluation.")
    max_episode_steps: Count = Field(default=10_000, description="The cap on an episode of an env with no time limit.")
    env: Annotated[EvalEnvConfig, BeforeValidator(_overlay)] = EvalEnvConfig()


class HttpConfig(Section):
    enabled: bool | Auto = Field(default=AUTO, description="`auto` is on for `asyncrl run`, and off from Python.")
    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: Annotated[Whole, Field(le=65535)] = Field(default=0, description="0 takes a free one.")


class LogConfig(Section):
    tensorboard: bool = Field(default=False, description="Write event files to `tensorboard/`. Needs that extra.")
    info_keys: list[str] = Field(
        default=[],
        description="Numbers in the `info` of an episode's last step, to log as `info/KEY`. Dots reach inside.",
    )
    info_sums: list[str] = Field(
        default=[], description="Numbers in `info` to sum over each episode, and log as `info_sum/KEY`."
    )


class ClusterConfig(Section):
    address: Annotated[str, AfterValidator(_ray_address)] | None = Field(
        default=None, description="Run the env workers on this Ray cluster: `auto` or its head's `host:port`."
    )
    node_timeout_s: Annotated[Positive, Field(ge=2)] = Field(
        default=30, description="A node that is silent for this long is lost. Also the deadline for connecting."
    )
    wait_timeout_s: Positive = Field(
        default=300, description="How long the run waits when it has no node to go on with."
    )


class Config(Section):
    """All the settings of a run."""

    env: Annotated[EnvConfig, BeforeValidator(_listed)]
    workers: WorkersConfig = WorkersConfig()
    algo: Annotated[SerializeAsAny[AlgoConfig], BeforeValidator(_by_name)] = PPOConfig()
    model: ModelConfig = ModelConfig()
    agents: AgentsConfig = AgentsConfig()
    learner: LearnerConfig = LearnerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    http: HttpConfig = HttpConfig()
    log: LogConfig = LogConfig()
    cluster: ClusterConfig = ClusterConfig()
    init_from: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, description="Start from the weights and normalisers in this run directory or checkpoint file."
    )
    total_steps: Count = Field(default=1_000_000, description="End after this many env steps, rounded up to a batch.")
    max_time_s: Positive | None = Field(
        default=None, description="End training after this long, counted per invocation. A last evaluation follows."
    )
    stop_at_return: Number | None = Field(
        default=None, description="End at this mean of the last 100 episodes, once every env has finished one."
    )
    stall_timeout_s: Positive | Auto = Field(
        default=AUTO,
        description="Fail when nothing at all moves for this long. `auto` is the longest deadline plus 60.",
    )
    seed: Whole | None = Field(default=None, description="Drawn and recorded when null.")
    deterministic: bool = Field(
        default=False, description="Repeat a run exactly, given the same seed, `workers.count` and hardware."
    )

    #: Values that were written with `${env:NAME}`, by their path. They are stored and shown in that form.
    _templates: dict[tuple[str | int, ...], str] = PrivateAttr(default_factory=dict)
    #: In settings that are sent to another process: the version of the user's files that it is to import.
    _code: Snapshot | None = PrivateAttr(default=None)

    def __getstate__(self) -> dict[Any, Any]:
        """The snapshot comes first, as unpickling a class among the settings already imports its file."""
        return {"code": self._code, **super().__getstate__()}

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        problems = []
        envs, workers = self.env.count, self.workers.count
        if not self.is_auto("env.count") and not self.is_auto("workers.count") and workers > envs:
            problems.append(f"workers.count ({workers}) is more than env.count ({envs}), and each worker needs an env")
        if self.deterministic and self.workers.inference == "central":
            problems.append("deterministic needs workers.inference=local, as central batches depend on timing")
        if self.model.feed_previous and self.model.memory == "none":
            problems.append("model.feed_previous needs model.memory=lstm or gru")
        if self.env.vector and self.algo.max_policy_lag == 0:
            problems.append("env.vector needs algo.max_policy_lag above 0, as its envs end rollouts at different times")
        if self.deterministic and not self.is_auto("agents.self_play") and self.agents.self_play:
            problems.append("deterministic needs agents.self_play=0, as the choice of opponents depends on timing")
        if problems:
            raise ValueError("\n  ".join(problems))
        return self

    @property
    def built_in(self) -> bool:
        """Whether the algorithm and the model are asyncrl's own, and so follow from the settings alone."""
        return self.algo.name in BUILT_IN and self.model.encoder is None

    def get(self, key: str) -> Any:
        value: Any = self
        for name in key.split("."):
            value = getattr(value, name)
        return value

    def is_auto(self, key: str) -> bool:
        return bool(self.get(key) == AUTO)

    def updated(self, values: dict[str, Any]) -> Self:
        """A copy with dotted keys set to values that are known to be valid."""
        config = self
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            change = {section: getattr(config, section).model_copy(update={name: value})} if section else {name: value}
            config = config.model_copy(update=change)
        return config

    def filled(self, defaults: dict[str, Any]) -> Self:
        """A copy in which those of the dotted keys that are `auto`, or were never given, take the given values."""

        def is_open(key: str) -> bool:
            section, _, name = key.rpartition(".")
            return self.is_auto(key) or name not in (self.get(section) if section else self).model_fields_set

        return self.updated({key: value for key, value in defaults.items() if is_open(key)})
