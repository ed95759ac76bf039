"""The policy and value networks, on a shared encoder and memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from asyncrl.config.schema import ModelConfig
from asyncrl.envs.spaces import Spaces
from asyncrl.models.base import Model
from asyncrl.models.distributions import ActionHead, Distribution
from asyncrl.models.residual import network_for, widths_of
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import final_rows

#: The most input elements that go through the encoder at once outside a minibatch, to bound the memory of a CNN.
_CHUNK_ELEMENTS = 1 << 23


@dataclass(slots=True)
class Inputs:
    """All that the networks read for some rows: [N, ...], or with memory [T, B, ...] and a [B, S] `state`."""

    prepared: Sequence[Tensor]
    mask: Tensor | None = None
    previous: Tensor | None = None
    starts: Tensor | None = None
    state: Tensor | None = None


class ActorCritic(Model):
    allows_critic_only = True

    def __init__(self, spaces: Spaces, config: ModelConfig) -> None:
        super().__init__(spaces, config)
        encoder = self.encoder
        self.head = head = ActionHead(spaces, config.initial_log_std)
        self.behaviour_size = head.packed_size
        #: How many of the features, at their end, only the critic sees.
        self._private = encoder.size - self.actor_encoder.size
        features = self.add_memory(config, head.input_size)
        # The first policy ignores its input, so priming the observation statistics does not change it.
        self.actor = network_for(config, features, head.input_size, 0.0)
        self.critic = network_for(config, features + self._private, 1, 1.0)
        self.summary = f"{self.input_summary}; actor and critic {widths_of(config)}"

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        return self.head.noise(rows, generator)

    def act(
        self, obs: Sequence[Tensor], state: Tensor, noise: Tensor | None, envs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        features, core = self.acting_features(obs, state)
        distribution = self.head.forward(self.actor.forward(features), obs[-1] if self.masked else None)
        actions = distribution.sample(noise)
        return actions, distribution.pack(), self.next_state(core, actions)

    def encode_actions(self, actions: Tensor) -> Tensor:
        return self.head.encode(actions)

    def choice_probabilities(self, obs: Sequence[Tensor], state: Tensor, envs: Tensor) -> Tensor:
        return self.head.unpack(self.act(obs, state, None, envs)[1]).choice_probabilities()

    def value(self, obs: Sequence[Tensor], state: Tensor) -> Tensor:
        features = self.encoder.forward(self.encoder.prepare(obs))
        if self.memory is not None:
            features = torch.cat([self.memory.step(self._seen(features), state)[0], features], 1)
        return self.critic.forward(features).squeeze(1)

    def forward(self, inputs: Inputs) -> tuple[Distribution, Tensor]:
        """The distribution and the value of each row, flattened to [N]."""
        if inputs.starts is None:
            return self._heads(self.encoder.forward(inputs.prepared), inputs.mask)
        features = self.encoder.forward([x.flatten(0, 1) for x in inputs.prepared])
        features = self._remember(features.unflatten(0, inputs.starts.shape), inputs).flatten(0, 1)
        return self._heads(features, None if inputs.mask is None else inputs.mask.flatten(0, 1))

    def review(self, rollout: Rollout[Tensor]) -> tuple[Inputs, Distribution, Tensor, Tensor]:
        """Run the current networks over a rollout.

        Returns its inputs for later passes, the distribution of each step [T * B], V of each step's observation
        [T, B], and V of the observation that truly followed it [T, B]: the final one where it was truncated.
        """
        steps, columns = rollout.rewards.shape
        prepared = self.encoder.prepare([x.flatten(0, 1) for x in rollout.obs])
        features = self._encode(prepared)
        count, final = steps * columns, None
        if len(rollout.final_obs[0]):  # with a spare row, as batch normalisation refuses a single one
            final = self._encode(self.encoder.prepare([torch.cat([x, x[:1]]) for x in rollout.final_obs]))[:-1]
        mask = rollout.obs[-1][:steps].flatten(0, 1) if self.masked else None
        inputs = Inputs([x[:count] for x in prepared], mask)
        if self.memory is not None:
            features = features.unflatten(0, (steps + 1, columns))
            whole, continued = self._sequence(rollout)
            if final is not None:
                final = self._remember_final(features, final, whole, continued, rollout.truncated)
            features = self._remember(features, whole).flatten(0, 1)
            assert whole.previous is not None and whole.starts is not None
            timed = [x.unflatten(0, (steps, columns)) for x in inputs.prepared]
            timed_mask = rollout.obs[-1][:steps] if self.masked else None
            inputs = Inputs(timed, timed_mask, whole.previous[:steps], whole.starts[:steps], whole.state)
        values = self.critic.forward(features).view(steps + 1, columns)
        next_values = values[1:].detach()
        if final is not None:
            rows = final_rows(rollout.truncated).flatten().clamp(min=0)
            final_values = self.critic.forward(final).detach().index_select(0, rows).view(steps, columns)
            next_values = torch.where(rollout.truncated, final_values, next_values)
        return inputs, self._policy(features[:count], mask), values[:steps], next_values

    def behaviour_log_prob(self, rollout: Rollout[Tensor]) -> Tensor:
        """[T * B]: the log probability that each action had when it was drawn."""
        return self.head.unpack(rollout.behaviour.flatten(0, 1)).log_prob_and_entropy(rollout.actions.flatten(0, 1))[0]

    def _heads(self, features: Tensor, mask: Tensor | None) -> tuple[Distribution, Tensor]:
        return self._policy(features, mask), self.critic.forward(features).squeeze(1)

    def _policy(self, features: Tensor, mask: Tensor | None) -> Distribution:
        return self.head.forward(self.actor.forward(self._seen(features)), mask)

    def _seen(self, features: Tensor) -> Tensor:
        """What the actor and the memory may read."""
        return features[..., : -self._private] if self._private else features

    def _encode(self, prepared: list[Tensor]) -> Tensor:
        rows = max(1, _CHUNK_ELEMENTS // sum(x[0].numel() for x in prepared))
        chunks = [self.encoder.forward(chunk) for chunk in zip(*(x.split(rows) for x in prepared), strict=True)]
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks)

    def _remember(self, features: Tensor, inputs: Inputs) -> Tensor:
        assert self.memory and inputs.previous is not None and inputs.starts is not None and inputs.state is not None
        output = self.memory.unroll(self._seen(features), inputs.previous, inputs.starts, inputs.state)
        return torch.cat([output, features], 2)

    def _sequence(self, rollout: Rollout[Tensor]) -> tuple[Inputs, Tensor]:
        """The memory's inputs for all T + 1 rows, and `previous` as it would be had no episode ended."""
        assert self.memory
        done = rollout.terminated | rollout.truncated
        starts = torch.cat([torch.zeros_like(done[:1]), done])
        core, first = rollout.state[:, : self.memory.core_size], rollout.state[:, self.memory.core_size :]
        continued = torch.cat(
            [first[None], self.memory.previous(self.encode_actions(rollout.actions), rollout.rewards)]
        )
        return Inputs([], None, continued * ~starts[..., None], starts, core), continued

    @torch.no_grad()
    def _remember_final(
        self, features: Tensor, final: Tensor, whole: Inputs, continued: Tensor, truncated: Tensor
    ) -> Tensor:
        """Replay the rollout with each final observation slipped in after its episode's last step."""
        assert whole.previous is not None and whole.starts is not None
        shift = torch.cat([torch.zeros_like(truncated[:1]), truncated]).cumsum(0)
        moved = shift + torch.arange(len(shift), device=shift.device)[:, None]
        columns = torch.arange(moved.shape[1], device=shift.device).expand_as(moved)
        rows, places = truncated.nonzero(as_tuple=True)
        slipped = (moved[rows, places] + 1, places)

        def stretch(x: Tensor, inserted: Tensor | bool) -> Tensor:
            longer = x.new_zeros(int(moved.max()) + 1, *x.shape[1:])
            longer[moved, columns], longer[slipped] = x, inserted
            return longer

        previous, starts = stretch(whole.previous, continued[rows + 1, places]), stretch(whole.starts, False)
        return self._remember(stretch(features, final), Inputs([], None, previous, starts, whole.state))[slipped]
