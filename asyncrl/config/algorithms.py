"""The settings under `algo`. Which keys exist depends on `algo.name`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field

from asyncrl.config.fields import AUTO, Auto, Code, Count, Fraction, Positive, Section, Weight, Whole

#: Networks compute in float32.
Coefficient = Annotated[Weight, Field(le=1e35)]
Effort = Literal["low", "medium", "high"]
_EFFORT = "Arithmetic spent to save env steps: see [effort](algorithms.md#effort)."
_IN_A_DUEL = "A [duel](agents.md#self-play) has its own default."


def _known(name: Any) -> Any:
    if isinstance(name, str) and ":" not in name and name not in BUILT_IN:
        raise ValueError(f"should be {', '.join(BUILT_IN)}, or path/to/file.py:Class")
    return name


class AlgoConfig(Section):
    """The keys that every algorithm has."""

    name: Annotated[Code, AfterValidator(_known)] = Field(
        default="ppo", description="`ppo`, `impala`, `a2c`, `dqn`, `sac`, or `path/to/file.py:Class` (provisional)."
    )
    rollout_steps: Count | Auto = Field(default=AUTO, description="Steps per env; a batch is `env.count` times this.")
    epochs: Count | Auto = Field(default=AUTO, description="Passes over each batch. With a replay, only 1.")
    minibatch_size: Count | Auto = Field(default=AUTO, description="Steps per gradient step; need divide nothing.")
    lr: Coefficient | Auto = Field(default=AUTO, description="The learning rate at the start.")
    lr_schedule: Literal["linear", "constant"] = Field(default="linear", description="`linear` is 0 at `total_steps`.")
    gamma: Fraction = Field(default=0.99, description=f"The discount. {_IN_A_DUEL}")
    max_grad_norm: Positive | Auto = Field(default=AUTO, description="Gradients are scaled down to this norm.")
    normalize_rewards: bool = Field(default=True, description="Divide rewards by the spread of the discounted return.")
    max_policy_lag: Annotated[Whole, Field(le=64)] | Auto = Field(
        default=AUTO, description="Batches by which collection may run ahead of learning; 0 is synchronous."
    )


class ActorCriticConfig(AlgoConfig):
    entropy_weight: Coefficient | Auto = Field(default=AUTO, description="The weight of the entropy bonus.")
    value_weight: Weight = Field(default=0.5, description="The weight of the value loss.")


class A2CConfig(ActorCriticConfig):
    value_weight: Weight = Field(default=0.25, description="The weight of the value loss.")


class PPOConfig(ActorCriticConfig):
    effort: Effort = Field(default="low", description=_EFFORT)
    gae_lambda: Fraction = Field(default=0.95, description=f"The trace decay of the advantage estimate. {_IN_A_DUEL}")
    objective: Literal["clip", "kl"] = Field(default="clip", description="Clip the ratio, or penalise the KL.")
    clip_range: Positive = Field(default=0.2, description="With `clip`: how far the ratio may move from 1.")
    kl_target: Positive = Field(default=0.01, description="With `kl`: the divergence that an update aims at.")
    update_episodes: Count | None = Field(default=None, description="Gather batches until this many episodes end.")
    max_update_steps: Count = Field(default=50_000, description="With `update_episodes`: update at this many anyway.")


class ImpalaConfig(ActorCriticConfig):
    rho_clip: Positive = Field(default=1.0, description="The cap on the importance weight of each TD error.")
    c_clip: Positive = Field(default=1.0, description="The cap on the importance weights along the trace.")
    trace_lambda: Fraction = Field(default=0.95, description="A further decay of the trace; 1 is the paper's default.")


class ReplayConfig(AlgoConfig):
    effort: Effort = Field(default="low", description=_EFFORT)
    replay_ratio: Positive | Auto = Field(default=AUTO, description="Gradient steps per env step.")
    replay_size: Annotated[Count, Field(ge=100)] = Field(default=1_000_000, description="Steps that the replay holds.")
    replay_memory_mb: Positive = Field(default=8000, description="It holds fewer if they would take more than this.")
    learning_starts: Whole | Auto = Field(default=AUTO, description="Steps in the replay before any gradient step.")
    n_steps: Annotated[Count, Field(le=100)] | Auto = Field(
        default=AUTO, description="Rewards summed before bootstrapping."
    )
    sequence_steps: Annotated[Count, Field(le=1024)] = Field(
        default=16, description="With `model.memory`: steps learned from in a row, after as many of burn-in."
    )
    relabel_goals: bool | Auto = Field(
        default=AUTO,
        description="Also learn from [goals that were achieved](algorithms.md#goals). `auto`: if the env can.",
    )


class DQNConfig(ReplayConfig):
    target_every: Count = Field(default=100, description="Gradient steps between copies to the target network.")
    epsilon: Fraction = Field(default=0.4, description="Env i of N explores with `epsilon^(1 + spread * i / (N - 1))`.")
    epsilon_spread: Weight = Field(default=7.0, description="That spread.")
    priority_exponent: Weight = Field(default=0.6, description="Alpha; 0 samples uniformly.")
    importance_exponent: Fraction = Field(default=0.4, description="Beta; 1 undoes the priorities' bias fully.")


class SACConfig(ReplayConfig):
    effort: Effort = Field(default="medium", description=_EFFORT)
    target_rate: Fraction = Field(default=0.01, description="How far the target critics move at each gradient step.")
    initial_temperature: Positive | Auto = Field(default=AUTO, description="The entropy's weight at the start.")


class UncheckedConfig(AlgoConfig):
    """For the user's own algorithm. Only the learner imports that, so the learner checks the other keys."""

    model_config = ConfigDict(extra="allow")


BUILT_IN: dict[str, tuple[str, type[AlgoConfig]]] = {
    "ppo": ("asyncrl.algorithms.ppo:PPO", PPOConfig),
    "impala": ("asyncrl.algorithms.impala:Impala", ImpalaConfig),
    "a2c": ("asyncrl.algorithms.a2c:A2C", A2CConfig),
    "dqn": ("asyncrl.algorithms.dqn:DQN", DQNConfig),
    "sac": ("asyncrl.algorithms.sac:SAC", SACConfig),
}


def settings_for(name: Any) -> type[AlgoConfig]:
    return BUILT_IN[name][1] if isinstance(name, str) and name in BUILT_IN else UncheckedConfig
