"""The gradient step that A2C and IMPALA share. They differ in how they estimate returns."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from asyncrl.algorithms.base import Algorithm, Metrics
from asyncrl.algorithms.minibatches import averaged, column_groups
from asyncrl.algorithms.optimizer import RMSPROP
from asyncrl.config import Config
from asyncrl.config.algorithms import ActorCriticConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.rollout import Rollout


class PolicyGradient[S: ActorCriticConfig](Algorithm[S, ActorCritic]):
    """One RMSProp step for each group of whole columns, on targets from the networks as they then are."""

    #: The value loss is this share of the mean squared error.
    value_share = 1.0

    def setup(self) -> None:
        self.optimizer = self.optimizer_for(self.model.parameters(), RMSPROP)

    @classmethod
    def defaults(cls, config: Config, spaces: Spaces) -> dict[str, Any]:
        return super().defaults(config, spaces) | {"algo.entropy_weight": 0.0 if spaces.continuous else 0.002}

    @abstractmethod
    def estimate(
        self, rollout: Rollout[Tensor], values: Tensor, next_values: Tensor, ratios: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The value targets and the advantages, given pi / mu. All are [T, B]."""

    def update(self, rollout: Rollout[Tensor], steps: int) -> Metrics:
        algo, lr = self.settings, self.learning_rate(steps)
        self.model.train()
        self.scale_rewards.observe(rollout)
        groups = column_groups(rollout, algo.minibatch_size, algo.epochs)
        metrics = averaged([self.step(self.scalar(lr), group) for group in groups])
        self.model.eval().observe(rollout)
        return {**metrics, "lr": lr}

    def gradient_step(self, lr: Tensor, rollout: Rollout[Tensor]) -> dict[str, Tensor]:
        algo = self.settings
        _, policy, values, next_values = self.model.review(rollout)
        log_prob, entropy = policy.log_prob_and_entropy(rollout.actions.flatten(0, 1))
        with torch.no_grad():
            log_ratios = (log_prob - self.model.behaviour_log_prob(rollout)).view_as(values)
            scaled = replace(rollout, rewards=self.scale_rewards(rollout.rewards))
            targets, advantages = self.estimate(scaled, values, next_values, log_ratios.exp())
        policy_loss = -(log_prob * advantages.flatten()).mean()
        value_loss = self.value_share * (values - targets).square().mean()
        loss = policy_loss + algo.value_weight * value_loss - algo.entropy_weight * entropy
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "grad_norm": self.optimizer.step(loss, lr),
            "lag_log_ratio": log_ratios.abs().mean(),
            "value_mean": values.mean(),
        }
