"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.algorithms.base import Terms
from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.algorithms.target import Target, evaluating
from asyncrl.config import Config
from asyncrl.config.algorithms import SACConfig
from asyncrl.envs.actions import is_bounded
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ConfigError
from asyncrl.models.squashed import SquashedGaussian, TwinCritics
from asyncrl.replay.buffer import Transitions
from asyncrl.rollout.data import Array


class SAC(OffPolicy[SACConfig, SquashedGaussian]):
    Settings = SACConfig

    def setup(self) -> None:
        super().setup()
        self.critics = TwinCritics(self.spaces, self.config.model).to(self.device)
        self.target = Target(self.critics)
        start = torch.tensor(math.log(self.settings.initial_temperature), device=self.device)
        self.log_temperature = nn.Parameter(start)
        self.critic_optimizer = self.optimizer_for(self.critics.parameters())
        self.optimizer = self.optimizer_for([*self.model.parameters(), self.log_temperature])

    @classmethod
    def defaults(cls, config: Config, spaces: Spaces) -> dict[str, Any]:
        if spaces.choices:
            fitting = "ppo" if spaces.continuous else "dqn or ppo"
            raise ConfigError(f"sac needs Box actions, and this env has discrete ones. Use algo.name={fitting}.")
        if unbounded := [leaf.name for leaf in spaces.action.leaves if not is_bounded(leaf).all()]:
            raise ConfigError(f"sac needs bounded actions, and {unbounded[0]} is not. Bound it, or use algo.name=ppo.")
        return super().defaults(config, spaces) | {"algo.replay_ratio": 0.5}

    @classmethod
    def build_model(cls, config: Config, spaces: Spaces) -> SquashedGaussian:
        return SquashedGaussian(spaces, config.model)

    def learn(self, lr: Tensor, batches: list[Transitions[Tensor]], places: Array, priorities: Array) -> list[Terms]:
        shape = (2, *batches[0].actions.shape)
        return [self.step(lr, batch, torch.randn(shape, device=self.device)) for batch in batches]

    def gradient_step(self, lr: Tensor, batch: Transitions[Tensor], noise: Tensor) -> Terms:
        actor, temperature = self.model, self.log_temperature.detach().exp()
        obs = actor.encoder.prepare(batch.obs)
        with torch.no_grad(), evaluating(actor.encoder):
            following = actor.encoder.prepare(batch.next_obs)
            next_actions, next_log_prob = actor.forward(following, noise[0])
            soft_value = self.target.network.forward(following, next_actions).amin(1) - temperature * next_log_prob
            target = batch.returns + batch.discounts * soft_value
        q = self.critics.forward(obs, actor.relative(batch.actions))
        q_loss = (q - target[:, None]).square().mean()
        grad_norm = self.critic_optimizer.step(q_loss, lr)

        actions, log_prob = actor.forward(obs, noise[1])
        policy_loss = (temperature * log_prob - self.critics.forward(obs, actions).amin(1)).mean()
        entropy = -log_prob.detach().mean()
        temperature_loss = self.log_temperature * (entropy + actor.action_size)  # the target is -1 per dimension
        self.optimizer.step(policy_loss + temperature_loss, lr)
        self.target.follow(self.settings.target_rate)
        return {
            "q_loss": q_loss,
            "policy_loss": policy_loss,
            "entropy": entropy,
            "temperature": temperature,
            "value_mean": q.mean(),
            "grad_norm": grad_norm,
        }
