"""Proximal policy optimisation (Schulman et al., 2017), clipped or with an adaptive KL penalty.

The data may come from a slightly older policy. As in decoupled PPO (Hilton et al., 2022), the ratio is clipped
against the policy at the start of the update, and each step is weighted by that policy's truncated importance to
the behaviour policy. With no lag, every weight is 1 and this is plain PPO.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from asyncrl.algorithms.base import Algorithm, Metrics, steps_for_batch
from asyncrl.algorithms.estimators import generalized_advantages
from asyncrl.algorithms.minibatches import averaged, joined, minibatches
from asyncrl.config import Config
from asyncrl.config.algorithms import PPOConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.models.actor_critic import ActorCritic, Inputs
from asyncrl.rollout import Rollout

_MOST_IMPORTANCE = 2.0
#: The ratio of two narrow Gaussians can overflow, and an infinity has no gradient even where it is clipped.
_MOST_LOG_RATIO = 20.0
# The KL penalty's constants are BatchPPO's (Hafner et al., 2017).
_KL_FACTOR, _KL_BAND, _KL_CUTOFF_WEIGHT = 1.5, 0.3, 1000.0
_FRUGAL_BATCH = 512
_MEDIUM: dict[str, Any] = {
    "algo.epochs": 10,
    "algo.minibatch_size": 128,
    "model.network": "residual",
    "model.hidden": [64],
    "model.activation": "relu",
    "model.initial_log_std": -0.5,
}
_BY_EFFORT = {"low": {}, "medium": _MEDIUM, "high": {**_MEDIUM, "model.hidden": [128, 128]}}


class PPO(Algorithm[PPOConfig, ActorCritic]):
    Settings = PPOConfig
    kl_weight: Tensor

    def setup(self) -> None:
        super().setup()
        self.register_buffer("kl_weight", torch.ones((), device=self.device))
        self._gathered: list[Rollout[Tensor]] = []

    @classmethod
    def defaults(cls, config: Config, spaces: Spaces) -> dict[str, Any]:
        effort = cast(PPOConfig, config.algo).effort
        batch, epochs, entropy_weight = (2048, 10, 0.0) if spaces.continuous else (1024, 8, 0.01)
        batch = batch if effort == "low" else _FRUGAL_BATCH
        own = {
            "algo.rollout_steps": min(steps_for_batch(batch, config), 1024),
            "algo.epochs": epochs,
            "algo.entropy_weight": entropy_weight,
        }
        return super().defaults(config, spaces) | own | _BY_EFFORT[effort]

    def update(self, rollout: Rollout[Tensor], steps: int) -> Metrics | None:
        algo, gathered = self.settings, self._gathered
        self.scale_rewards.observe(rollout)
        gathered.append(rollout)
        if algo.update_episodes:
            episodes = sum(int((batch.terminated | batch.truncated).sum()) for batch in gathered)
            if episodes < algo.update_episodes and len(gathered) * rollout.rewards.numel() < algo.max_update_steps:
                return None
        self._gathered = []
        return self._learn(gathered[0] if len(gathered) == 1 else joined(gathered), self.learning_rate(steps))

    def trial(self, rollout: Rollout[Tensor]) -> None:
        self._learn(rollout, 0.0)

    def _learn(self, rollout: Rollout[Tensor], lr: float) -> Metrics:
        algo, model, actions = self.settings, self.model, rollout.actions.flatten(0, 1)
        with torch.no_grad():
            inputs, start_policy, values, next_values = model.review(rollout)
            start_log_prob, _ = start_policy.log_prob_and_entropy(actions)
            start = [start_policy.pack()] if algo.objective == "kl" else []
        rewards = self.scale_rewards(rollout.rewards)
        advantages = generalized_advantages(
            rewards, values, next_values, rollout.terminated, rollout.truncated, algo.gamma, algo.gae_lambda
        ).flatten()
        returns, spread = advantages + values.flatten(), advantages.std(correction=0)
        log_importance = start_log_prob - model.behaviour_log_prob(rollout)
        weighted = (advantages - advantages.mean()) / (spread + 1e-8) * log_importance.exp().clamp(max=_MOST_IMPORTANCE)

        model.train()
        targets, rate = (actions, start_log_prob, weighted, returns, *start), self.scalar(lr)
        for _ in range(algo.epochs):
            last_epoch = [self.step(rate, *part) for part in minibatches(inputs, targets, algo.minibatch_size)]
        model.eval()

        with torch.no_grad():
            log_ratio = torch.cat([terms.pop("log_ratio") for terms in last_epoch])
            if start:
                bound = self._adapt_kl_weight(model.head.unpack(*start).kl_to(model.review(rollout)[1]))
            else:
                clipped = log_ratio.expm1().abs() > algo.clip_range
                bound = {"kl": (log_ratio.expm1() - log_ratio).mean(), "clip_fraction": clipped.float().mean()}
        model.observe(rollout)
        return {
            **averaged(last_epoch),
            **bound,
            "lag_log_ratio": log_importance.abs().mean(),
            "value_mean": values.mean(),
            "explained_variance": 1 - spread.square() / returns.var(correction=0).clamp(min=1e-12),
            "lr": lr,
        }

    def gradient_step(self, lr: Tensor, inputs: Inputs, targets: Sequence[Tensor]) -> dict[str, Tensor]:
        loss, terms = self._loss(inputs, *targets)
        return {**terms, "grad_norm": self.optimizer.step(loss, lr)}

    def _loss(
        self,
        inputs: Inputs,
        actions: Tensor,
        start_log_prob: Tensor,
        advantages: Tensor,
        returns: Tensor,
        start_policy: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        algo = self.settings
        policy, values = self.model.forward(inputs)
        log_prob, entropy = policy.log_prob_and_entropy(actions)
        log_ratio = log_prob - start_log_prob
        if self.spaces.continuous:
            log_ratio = log_ratio.clamp(max=_MOST_LOG_RATIO)
        ratio = log_ratio.exp()
        if start_policy is None:
            clipped = ratio.clamp(1 - algo.clip_range, 1 + algo.clip_range)
            policy_loss = -torch.minimum(ratio * advantages, clipped * advantages).mean()
        else:
            kl = self.model.head.unpack(start_policy).kl_to(policy)
            cutoff = _KL_CUTOFF_WEIGHT * (kl - 2 * algo.kl_target).relu().square()
            policy_loss = self.kl_weight * kl + cutoff - (ratio * advantages).mean()
        value_loss = torch.nn.functional.mse_loss(values, returns)
        loss = torch.add(policy_loss, value_loss, alpha=algo.value_weight)
        if algo.entropy_weight:
            loss = torch.sub(loss, entropy, alpha=algo.entropy_weight)
        return loss, {"log_ratio": log_ratio, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def _adapt_kl_weight(self, kl: Tensor) -> dict[str, Tensor]:
        excess = kl / self.settings.kl_target - 1
        # Bounded, or a long spell of tiny steps would leave it too small to ever matter again.
        self.kl_weight.mul_(_KL_FACTOR ** (excess.sign() * (excess.abs() > _KL_BAND))).clamp_(1e-4, 1e4)
        return {"kl": kl, "kl_weight": self.kl_weight}
