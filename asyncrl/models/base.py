"""What the runtime asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from asyncrl.config.schema import ModelConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ConfigError
from asyncrl.models.encoders import Encoder, SplitEncoder, UserEncoder, build_encoder
from asyncrl.models.memory import Memory, memory_for
from asyncrl.rollout import Rollout


class Model(nn.Module, ABC):
    """The networks that act. The sizes are those of one env's row in a rollout."""

    state_size = 0
    behaviour_size = 0
    #: Whether it acts through `actor_encoder` alone, so that a critic can be shown more.
    allows_critic_only = False
    summary: str

    def __init__(self, spaces: Spaces, config: ModelConfig) -> None:
        super().__init__()
        if config.critic_only and not self.allows_critic_only:
            raise ConfigError(
                "model.critic_only needs a critic apart from the actor, which dqn and other models that act on their "
                "values do not have. Leave it out, or use algo.name=ppo, impala, a2c or sac."
            )
        self.encoder = build_encoder(spaces, config)
        self.action_size = len(spaces.choices) + spaces.continuous
        self.masked = spaces.mask is not None
        self.memory: Memory | None = None

    def add_memory(self, config: ModelConfig, encoded_action_size: int) -> int:
        """Put any `model.memory` after the actor's encoder. Returns the size of `acting_features`."""
        features = self.actor_encoder.size
        self.memory = memory = memory_for(config, features, encoded_action_size)
        if memory is None:
            return features
        self.state_size = memory.state_size
        return features + memory.size

    def acting_features(self, obs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """The features of the arguments of `act`, after the output of any memory; and what `next_state` needs."""
        encoder, memory = self.actor_encoder, self.memory
        features = encoder.forward(encoder.prepare(obs))
        if memory is None:
            return features, state
        output, core = memory.step(features, state)
        return torch.cat([output, features], 1), core

    def next_state(self, core: Tensor, actions: Tensor) -> Tensor:
        memory = self.memory
        if memory is None:
            return core
        return memory.next_state(core, self.encode_actions(actions) if memory.feeds_previous else actions)

    def encode_actions(self, actions: Tensor) -> Tensor:
        """Raw actions as a memory takes them."""
        return actions

    @property
    def input_summary(self) -> str:
        return self.encoder.summary + (self.memory.summary if self.memory else "")

    @property
    def actor_encoder(self) -> Encoder | UserEncoder:
        encoder = self.encoder
        return encoder.shared if isinstance(encoder, SplitEncoder) else encoder

    @abstractmethod
    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        """All the randomness of that many actions, as [rows, ...] on the CPU."""

    @abstractmethod
    def act(
        self, obs: Sequence[Tensor], state: Tensor, noise: Tensor | None, envs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step of the N `envs`: raw actions, their packed distribution and the next state. No noise is greedy.

        `obs` has only the leaves that the actor sees, then any mask.
        """

    def choice_probabilities(self, obs: Sequence[Tensor], state: Tensor, envs: Tensor) -> Tensor:
        """[N, sum of the choices]: how likely `act` is to pick each value of each choice, given noise."""
        raise NotImplementedError(f"{type(self).__name__} gives no probabilities.")

    def value(self, obs: Sequence[Tensor], state: Tensor) -> Tensor:
        """[N], in scaled rewards. Unlike `act`, it takes every leaf."""
        raise NotImplementedError(f"{type(self).__name__} gives no values.")

    def prime(self, rollout: Rollout[Tensor]) -> None:
        """Give statistics that have seen nothing yet a start, so that the first update sees sensible numbers."""
        for keeper, values in self.encoder.statistics([x[:-1] for x in rollout.obs]):
            keeper.prime(values, rollout.envs)

    def observe(self, rollout: Rollout[Tensor]) -> None:
        """Move the observation statistics. That changes the policy, so it belongs at the end of an update."""
        for keeper, values in self.encoder.statistics([x[:-1] for x in rollout.obs]):
            keeper.observe(values, rollout.envs)
