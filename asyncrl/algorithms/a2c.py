"""Advantage actor-critic on n-step returns (Mnih et al., 2016), with one learner in place of shared gradients.

As in A3C, a rollout may be a few updates old. Its returns are used as they are, and each step's policy gradient is
weighted by min(1, pi / mu), so that actions the policy has since dropped are not pushed down for ever.
"""

from typing import Any

from torch import Tensor

from asyncrl.algorithms.estimators import generalized_advantages
from asyncrl.algorithms.policy_gradient import PolicyGradient
from asyncrl.config import Config
from asyncrl.config.algorithms import A2CConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.rollout import Rollout


class A2C(PolicyGradient[A2CConfig]):
    Settings = A2CConfig

    @classmethod
    def defaults(cls, config: Config, spaces: Spaces) -> dict[str, Any]:
        return super().defaults(config, spaces) | {"algo.rollout_steps": 16}

    def estimate(
        self, rollout: Rollout[Tensor], values: Tensor, next_values: Tensor, ratios: Tensor
    ) -> tuple[Tensor, Tensor]:
        # With lambda 1, this is the n-step return to the end of the rollout, less the value.
        advantages = generalized_advantages(
            rollout.rewards, values, next_values, rollout.terminated, rollout.truncated, self.settings.gamma, 1.0
        )
        return values + advantages, advantages * ratios.clamp(max=1)
