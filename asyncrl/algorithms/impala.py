"""IMPALA (Espeholt et al., 2018): actor-critic on V-trace targets, which correct for policy lag."""

from typing import Any

from torch import Tensor

from asyncrl.algorithms.base import steps_for_batch
from asyncrl.algorithms.estimators import v_trace
from asyncrl.algorithms.policy_gradient import PolicyGradient
from asyncrl.config import Config
from asyncrl.config.algorithms import ImpalaConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.rollout import Rollout


class Impala(PolicyGradient[ImpalaConfig]):
    Settings = ImpalaConfig
    value_share = 0.5  # as in the paper

    @classmethod
    def defaults(cls, config: Config, spaces: Spaces) -> dict[str, Any]:
        unroll = min(steps_for_batch(512, config), 100)
        return super().defaults(config, spaces) | {"algo.rollout_steps": unroll, "algo.max_policy_lag": 2}

    def estimate(
        self, rollout: Rollout[Tensor], values: Tensor, next_values: Tensor, ratios: Tensor
    ) -> tuple[Tensor, Tensor]:
        algo, endings = self.settings, (rollout.terminated, rollout.truncated)
        clips = (algo.rho_clip, algo.c_clip)
        return v_trace(rollout.rewards, values, next_values, *endings, ratios, algo.gamma, *clips, algo.trace_lambda)
