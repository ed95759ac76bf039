"""Proximal policy optimisation (Schulman et al., 2017).

The data may come from a slightly older policy. As in decoupled PPO (Hilton et al., 2022), the ratio is clipped
against the policy at the start of the update, and each step is weighted by that policy's truncated importance to
the behaviour policy. With no lag, every weight is 1 and this is plain PPO.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asyncrl.algorithms.base import Algorithm
from asyncrl.algorithms.estimators import generalized_advantages
from asyncrl.algorithms.minibatches import minibatches
from asyncrl.algorithms.optimizer import FlatAdam
from asyncrl.algorithms.rewards import RewardScaler
from asyncrl.config import Config
from asyncrl.envs.spaces import Spaces
from asyncrl.models.actor_critic import ActorCritic, Inputs
from asyncrl.rollout import Rollout

_MOST_IMPORTANCE = 2.0


class PPO(Algorithm):
    def __init__(self, config: Config, model: ActorCritic, heartbeat: Callable[[], None]) -> None:
        super().__init__(config, model, heartbeat)
        self.optimizer = FlatAdam(model.parameters(), config.algo.max_grad_norm, heartbeat)
        self.scale_rewards = RewardScaler(config.algo.gamma).to(self.optimizer.mean.device)

    @staticmethod
    def defaults(config: Config, spaces: Spaces) -> dict[str, Any]:
        batch, epochs, lr, entropy = (2048, 10, 5e-4, 0.0) if spaces.continuous else (1024, 8, 1e-3, 0.01)
        return {
            "algo.rollout_steps": min(max(batch // int(config.env.count), 16), 1024),
            "algo.epochs": epochs,
            "algo.minibatch_size": 256,
            "algo.lr": lr,
            "algo.entropy_weight": entropy,
            "algo.max_policy_lag": 1,
        }

    def update(self, rollout: Rollout[Tensor], steps: int) -> dict[str, Tensor | float]:
        algo, model = self.config.algo, self.model
        lr = float(algo.lr) * (max(0.0, 1 - steps / self.config.total_steps) if algo.lr_schedule == "linear" else 1)

        inputs, start_policy, values, next_values = model.review(rollout)
        rewards = self.scale_rewards(rollout) if algo.normalize_rewards else rollout.rewards
        advantages = generalized_advantages(
            rewards, values, next_values, rollout.terminated, rollout.truncated, algo.gamma, algo.gae_lambda
        ).flatten()
        returns = advantages + values.flatten()

        actions = rollout.actions.flatten(0, 1)
        with torch.no_grad():
            start_log_prob, _ = start_policy.log_prob_and_entropy(actions)
        behaviour_log_prob, _ = model.head.unpack(rollout.behaviour.flatten(0, 1)).log_prob_and_entropy(actions)
        log_importance = start_log_prob - behaviour_log_prob
        spread = advantages.std(correction=0)
        weighted = (advantages - advantages.mean()) / (spread + 1e-8) * log_importance.exp().clamp(max=_MOST_IMPORTANCE)

        model.train()
        for _ in range(int(algo.epochs)):
            last_epoch = []
            for part, targets in minibatches(
                inputs, (actions, start_log_prob, weighted, returns), int(algo.minibatch_size)
            ):
                loss, terms = self._loss(part, *targets)
                last_epoch.append((*terms, self.optimizer.step(loss, lr)))
        model.eval()
        model.observe(rollout)

        with torch.no_grad():
            log_ratios, *scalars = zip(*last_epoch, strict=True)
            policy_loss, value_loss, entropy, grad_norm = (torch.stack(column).mean() for column in scalars)
            log_ratio = torch.cat(log_ratios)
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "grad_norm": grad_norm,
            "kl": (log_ratio.expm1() - log_ratio).mean(),
            "clip_fraction": (log_ratio.expm1().abs() > algo.clip_range).float().mean(),
            "lag_log_ratio": log_importance.abs().mean(),
            "value_mean": values.mean(),
            "explained_variance": 1 - spread.square() / returns.var(correction=0).clamp(min=1e-12),
            "lr": lr,
        }

    def _loss(
        self, inputs: Inputs, actions: Tensor, start_log_prob: Tensor, advantages: Tensor, returns: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        algo = self.config.algo
        policy, values = self.model.forward(inputs)
        log_prob, entropy = policy.log_prob_and_entropy(actions)
        log_ratio = log_prob - start_log_prob
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - algo.clip_range, 1 + algo.clip_range)
        policy_loss = -torch.minimum(ratio * advantages, clipped * advantages).mean()
        value_loss = torch.nn.functional.mse_loss(values, returns)
        loss = torch.add(policy_loss, value_loss, alpha=algo.value_weight)
        if algo.entropy_weight:
            loss = torch.sub(loss, entropy, alpha=float(algo.entropy_weight))
        return loss, (log_ratio, policy_loss, value_loss, entropy)
