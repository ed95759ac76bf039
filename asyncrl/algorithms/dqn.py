"""Ape-X DQN (Horgan et al., 2018): double, dueling, n-step Q-learning from a prioritised replay."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from asyncrl.algorithms.base import Terms
from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.algorithms.target import Target, evaluating
from asyncrl.config import Config
from asyncrl.config.algorithms import DQNConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ConfigError
from asyncrl.models.dueling import DuelingQ
from asyncrl.models.tensors import to_tensor
from asyncrl.replay.buffer import Transitions
from asyncrl.rollout.data import Array

_LEAST_ERROR = 1e-4


class DQN(OffPolicy[DQNConfig, DuelingQ]):
    Settings = DQNConfig

    def setup(self) -> None:
        super().setup()
        self.target = Target(self.model)
        self.optimizer = self.optimizer_for(self.model.parameters())

    @classmethod
    def defaults(cls, config: Config, spaces: Spaces) -> dict[str, Any]:
        if spaces.continuous:
            fitting = "ppo" if spaces.choices else "sac or ppo"
            raise ConfigError(f"dqn needs discrete actions, and this env has a Box. Use algo.name={fitting}.")
        ratio = {"low": 1 / 16, "medium": 0.5, "high": 2.0}[cast(DQNConfig, config.algo).effort]
        own = {"algo.minibatch_size": 128, "algo.replay_ratio": ratio, "algo.n_steps": 3}
        return super().defaults(config, spaces) | own

    @classmethod
    def build_model(cls, config: Config, spaces: Spaces) -> DuelingQ:
        algo, envs = cast(DQNConfig, config.algo), config.env.count
        # A lone env can be neither end of the ladder: it must both explore and exploit.
        rungs = np.linspace(0, 1, envs) if envs > 1 else np.array([0.2])
        return DuelingQ(spaces, config.model, (algo.epsilon ** (1 + algo.epsilon_spread * rungs)).tolist())

    def first_priorities(self, places: Array) -> Array | float:
        """New steps enter with their own TD error, and not with the greatest priority."""
        if self.model.memory:
            return super().first_priorities(places)
        chunks = np.array_split(places, -(-len(places) // 512))
        errors = self.model.values.errors
        with torch.no_grad():
            return self._priorities(torch.cat([errors(*self._q_and_target(self.read(part))) for part in chunks]))

    def learn(self, lr: Tensor, batches: list[Transitions[Tensor]], places: Array, priorities: Array) -> list[Terms]:
        # (N * P(i))^-beta over its greatest value in the minibatch, in which N and the total priority cancel.
        weights = (priorities.min(1, keepdims=True) / priorities) ** self.settings.importance_exponent
        results, before = [], int(self.optimizer.steps)
        for batch, row in zip(batches, to_tensor(weights, self.device), strict=True):
            results.append(self.step(lr, batch, row))
            if (before + len(results)) % self.settings.target_every == 0:
                self.target.follow(1.0)
        self._replay.prioritize(places.ravel(), self._priorities(torch.cat([terms.pop("errors") for terms in results])))
        return results

    def gradient_step(self, lr: Tensor, batch: Transitions[Tensor], weights: Tensor) -> Terms:
        q, target = self._q_and_target(batch)
        values = self.model.values
        loss = (weights * values.losses(q, target)).mean()
        errors, value_mean = values.errors(q.detach(), target), values.mean(q.detach()).mean()
        terms = {"errors": errors, "q_loss": loss, "td_error": errors.abs().mean(), "value_mean": value_mean}
        return {**terms, "grad_norm": self.optimizer.step(loss, lr)}

    def _q_and_target(self, batch: Transitions[Tensor]) -> tuple[Tensor, Tensor]:
        """Double Q-learning: the online network picks the next action, and the target network values it."""
        model, (obs, following) = self.model, self.readings(batch)
        with torch.no_grad(), evaluating(model.encoder):
            best = model.best(model.forward(following), batch.next_obs)
            next_q = model.q_of(self.target.network.forward(following), best)
            target = model.values.target(next_q, batch.returns, batch.discounts)
        return model.q_of(model.forward(obs), batch.actions), target

    def _priorities(self, errors: Tensor) -> Array:
        # An update that goes non-finite is undone, but the replay is not, so nothing of the kind may enter it.
        sizes = errors.abs().nan_to_num(1.0, 1.0).cpu().numpy().astype(np.float64)
        return cast(Array, (sizes + _LEAST_ERROR) ** self.settings.priority_exponent)
