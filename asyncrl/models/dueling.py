"""A dueling Q network that explores with a different epsilon in each env."""

from collections.abc import Sequence

import torch
from torch import Tensor

from asyncrl.config.schema import ModelConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.models.base import Model
from asyncrl.models.distributions import ActionHead
from asyncrl.models.memory import Reading, features_of
from asyncrl.models.residual import network_for, widths_of
from asyncrl.models.tensors import CPU
from asyncrl.models.values import values_for


class DuelingQ(Model):
    """Q(s, a) = V(s) + A(s, a) - mean A(s, .), after Wang et al. (2016).

    An action made of several choices has an advantage for each, and they add up, so the best is still an argmax.
    """

    epsilons: Tensor

    def __init__(self, spaces: Spaces, config: ModelConfig, epsilons: Sequence[float]) -> None:
        super().__init__(spaces, config)
        self.head = ActionHead(spaces, 0.0)
        self.values = values_for(config, huber=True)
        features = self.add_memory(config, self.head.input_size)
        self.network = network_for(config, features, self.values.size + self.head.input_size, 0.1)
        self.register_buffer("epsilons", torch.tensor(epsilons)[:, None], persistent=False)
        self.summary = f"{self.input_summary}; dueling Q network {widths_of(config)}"

    def forward(self, reading: Reading) -> Tensor:
        """[N, values.size + choices]: V, then the advantages."""
        return self.network.forward(features_of(self.encoder, self.memory, reading))

    def q_of(self, output: Tensor, actions: Tensor) -> Tensor:
        """[N, values.size], for raw actions [N, A]."""
        q, start = output[:, : self.values.size], 0
        for advantages in self.head.forward(self._advantages(output), None).logits:
            end = start + advantages.shape[1]
            taken = advantages.gather(2, actions[:, start:end, None].long())[..., 0]
            q, start = self.values.shifted(q, (taken - advantages.mean(2)).sum(1)), end
        return q

    def best(self, output: Tensor, obs: Sequence[Tensor]) -> Tensor:
        return self._best_of(self._advantages(output), obs)

    def value(self, obs: Sequence[Tensor], state: Tensor) -> Tensor:
        output = self.network.forward(self.acting_features(obs, state)[0])
        return self.values.mean(self.q_of(output, self.best(output, obs)))

    def choice_probabilities(self, obs: Sequence[Tensor], state: Tensor, envs: Tensor) -> Tensor:
        advantages = self._advantages(self.network.forward(self.acting_features(obs, state)[0]))
        mask = obs[-1] if self.masked else None
        greedy = [
            torch.zeros_like(part).scatter_(2, part.argmax(2, keepdim=True), 1).flatten(1)
            for part in self.head.forward(advantages, mask).logits
        ]
        uniform = self.head.forward(torch.zeros_like(advantages), mask).choice_probabilities()
        return torch.cat(greedy, 1).lerp(uniform, self.epsilons.index_select(0, envs))

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        return torch.rand(rows, 1 + self.head.input_size, generator=generator, device=CPU)

    def act(
        self, obs: Sequence[Tensor], state: Tensor, noise: Tensor | None, envs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        features, core = self.acting_features(obs, state)
        scores = self._advantages(self.network.forward(features))
        if noise is not None:  # the best of random scores is a uniform choice among the allowed actions
            scores = torch.where(noise[:, :1] < self.epsilons.index_select(0, envs), noise[:, 1:], scores)
        actions = self._best_of(scores, obs)
        return actions, scores[:, :0], self.next_state(core, actions)

    def encode_actions(self, actions: Tensor) -> Tensor:
        return self.head.encode(actions)

    def _advantages(self, output: Tensor) -> Tensor:
        return output[:, self.values.size :]

    def _best_of(self, scores: Tensor, obs: Sequence[Tensor]) -> Tensor:
        return self.head.forward(scores, obs[-1] if self.masked else None).sample(None)
