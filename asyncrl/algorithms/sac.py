"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018)."""

import math
from typing import Any, cast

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

_MEDIUM = {"algo.replay_ratio": 1.0, "algo.n_steps": 1, "algo.initial_temperature": 0.01}
_BY_EFFORT = {
    "low": {"algo.replay_ratio": 0.5, "algo.n_steps": 1, "algo.initial_temperature": 0.1},
    "medium": _MEDIUM,
    "high": {**_MEDIUM, "algo.replay_ratio": 4.0},
}
#: For each dimension of the action. That of a residual network is the entropy of a Gaussian with this spread.
_PLAIN_ENTROPY, _RESIDUAL_SPREAD = -1.0, 0.15


class SAC(OffPolicy[SACConfig, SquashedGaussian]):
    Settings = SACConfig

    def setup(self) -> None:
        super().setup()
        self.critics = TwinCritics(self.spaces, self.config.model).to(self.device)
        self.target = Target(self.critics)
        self._residual = self.config.model.network == "residual"
        entropy = math.log(_RESIDUAL_SPREAD * math.sqrt(2 * math.pi * math.e)) if self._residual else _PLAIN_ENTROPY
        self._wanted_entropy = entropy * self.model.action_size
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
        return super().defaults(config, spaces) | _BY_EFFORT[cast(SACConfig, config.algo).effort]

    @classmethod
    def build_model(cls, config: Config, spaces: Spaces) -> SquashedGaussian:
        return SquashedGaussian(spaces, config.model)

    @property
    def gradient_steps(self) -> Tensor:
        return self.critic_optimizer.steps

    def learn(self, lr: Tensor, batches: list[Transitions[Tensor]], places: Array, priorities: Array) -> list[Terms]:
        """A residual actor learns at every second step, which costs it nothing in score."""
        results: list[Terms] = []
        for i, batch in enumerate(batches):
            draws = 1 if self._residual and i % 2 else 2
            terms = self.step(lr, batch, torch.randn(draws, *batch.actions.shape, device=self.device))
            results.append(results[-1] | terms if results else terms)
        return results

    def gradient_step(self, lr: Tensor, batch: Transitions[Tensor], noise: Tensor) -> Terms:
        """`noise` has a draw for the critics' target, and if the actor is to learn as well, one for that."""
        actor, values, temperature = self.model, self.critics.values, self.log_temperature.detach().exp()
        obs, following = self.readings(batch)
        with torch.no_grad(), evaluating(actor.encoder):
            next_actions, next_log_prob = actor.forward(following, noise[0])
            soft_returns = torch.addcmul(batch.returns, batch.discounts, temperature * next_log_prob, value=-1)
            next_q = values.lower(self.target.network.forward(following, next_actions))
            target = values.target(next_q, soft_returns, batch.discounts)
        q = self.critics.forward(obs, actor.relative(batch.actions))
        q_loss = values.losses(q, target).mean()
        grad_norm = self.critic_optimizer.step(q_loss, lr)
        self.target.follow(self.settings.target_rate)
        if len(noise) == 1:
            return {"q_loss": q_loss, "grad_norm": grad_norm}

        actions, log_prob = actor.forward(obs, noise[1])
        policy_loss = (temperature * log_prob - self.critics.lower_value(obs, actions)).mean()
        entropy = -log_prob.detach().mean()
        self.optimizer.step(policy_loss + self.log_temperature * (entropy - self._wanted_entropy), lr)
        return {
            "q_loss": q_loss,
            "policy_loss": policy_loss,
            "entropy": entropy,
            "temperature": temperature,
            "value_mean": values.mean(q.detach()).mean(),
            "grad_norm": grad_norm,
        }
