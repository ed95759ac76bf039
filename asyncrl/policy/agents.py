"""One agent's policy, out of a run with several agents."""

import copy
import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.agents.game import AgentState
from asyncrl.agents.players import Player
from asyncrl.agents.policies import STATE
from asyncrl.agents.roster import Agent, Roster, has_agents
from asyncrl.config import Config
from asyncrl.config.fields import Code
from asyncrl.config.sources import from_text
from asyncrl.config.stored import dump
from asyncrl.envs.visible import Visible
from asyncrl.errors import ConfigError
from asyncrl.models.base import Model
from asyncrl.models.replayable import is_replayable
from asyncrl.models.tensors import CPU
from asyncrl.policy.inputs import InputReader
from asyncrl.policy.runner import ModelRunner
from asyncrl.policy.saved import Policy, code_in, read_tensors
from asyncrl.rollout.data import Array
from asyncrl.seeds import Seeds
from asyncrl.storage.checkpoints import Checkpoint


def policy_checkpoint(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """One policy's part of a checkpoint, as if a run of its own had written it."""
    policy, prefix = checkpoint.meta["spaces"]["policies"][name], f"policies/{name}/"
    settings = from_text(checkpoint.meta["config"])
    settings["env"]["count"] *= len(policy["agents"])
    settings["model"]["critic_only"] += [STATE] * policy["central"]
    tensors = {key.removeprefix(prefix): x for key, x in read_tensors(checkpoint).items() if key.startswith(prefix)}
    torch.save(tensors, state := io.BytesIO())
    meta = {**checkpoint.meta, "config": dump({key: settings[key] for key in ("env", "algo", "model")})}
    return replace(checkpoint, meta={**meta, "spaces": policy["spaces"]}, state=state.getvalue())


def policy_in(
    checkpoint: Checkpoint, agent: str | None, *, trust_code: bool = False, encoder: Code | None = None
) -> Policy:
    """The policy in any checkpoint. `agent` may be left out where only one was trained."""
    if not has_agents(checkpoint.meta["spaces"]):
        if agent is not None:
            raise ConfigError(f"{checkpoint.path} was trained on an env with a single agent, so name none.")
        return Policy(checkpoint, trust_code=trust_code, encoder=encoder)
    trained = trained_agents(checkpoint)
    name = next(iter(trained)) if agent is None and len(trained) == 1 else str(agent)
    if name not in trained:
        problem = "Name one of them, with agent= or --agent" if agent is None else f"It has none for {agent!r}"
        raise ConfigError(f"{checkpoint.path} holds policies for {', '.join(trained)}. {problem}.")
    return AgentPolicy(checkpoint, name, trust_code=trust_code, encoder=encoder)


def trained_agents(checkpoint: Checkpoint) -> dict[str, str]:
    """The name of each agent's policy."""
    policies = checkpoint.meta["spaces"]["policies"]
    return {agent: name for name, policy in policies.items() for agent in policy["agents"]}


class _AsAgent(Model):
    """A shared model that has been told which agent it is, and so takes that agent's own observations."""

    def __init__(self, shared: Model, identity: int) -> None:
        torch.nn.Module.__init__(self)
        self.shared, self._identity = shared, identity
        self.action_size, self.state_size = shared.action_size, shared.state_size

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        return self.shared.noise(rows, generator)

    def act(
        self, obs: Sequence[Tensor], state: Tensor, noise: Tensor | None, envs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.shared.act(self.with_identity(obs), state, noise, envs)

    def choice_probabilities(self, obs: Sequence[Tensor], state: Tensor, envs: Tensor) -> Tensor:
        return self.shared.choice_probabilities(self.with_identity(obs), state, envs)

    def with_identity(self, obs: Sequence[Tensor]) -> list[Tensor]:
        return [obs[0].new_full((obs[0].shape[0],), self._identity, dtype=torch.int64), *obs]


class AgentPolicy(Policy):
    """Takes the agent's observation as the env gives it."""

    def __init__(
        self, checkpoint: Checkpoint, agent: str, *, trust_code: bool, encoder: str | Callable[..., Any] | None
    ) -> None:
        description, name = checkpoint.meta["spaces"], trained_agents(checkpoint)[agent]
        super().__init__(policy_checkpoint(checkpoint, name), trust_code=trust_code, encoder=encoder)
        roster = Roster(description)
        self._shared, self._agents = self.model, description["policies"][name]["agents"]
        self._central = description["policies"][name]["central"]
        self._taped = is_replayable(self._shared)
        self.spaces = roster.agents[roster.names.index(agent)].spaces
        self.critic_only = [key for key in self.critic_only if key != STATE]
        self.acting_spaces = Visible(self.spaces, self.critic_only).spaces
        self._read, self._read_whole = InputReader(self.acting_spaces), InputReader(self.spaces)
        self._become(agent)

    def for_agent(self, agent: str) -> AgentPolicy:
        """The same weights, for another agent that shares them."""
        other = copy.copy(self)
        other._become(agent)
        return other

    def value(self, observation: Any, mask: Any = None, *, reward: float = 0.0) -> float:
        if self._central:
            raise ValueError("This policy's critic is central, so one agent's observation does not give its value.")
        return super().value(observation, mask, reward=reward)

    def _critic_inputs(self, obs: list[Tensor]) -> list[Tensor]:
        return self.model.with_identity(obs) if isinstance(self.model, _AsAgent) else obs

    def _become(self, agent: str) -> None:
        if len(self._agents) > 1:
            self.model = _AsAgent(self._shared, self._agents.index(agent))
            self._run_model = ModelRunner(self.model, CPU, taped=self._taped)


class TrainedPlayer:
    """A trained policy as a `Player`, with a memory and noise of its own."""

    def __init__(self, policy: Policy, agent: Agent, seed: int, *, sample: bool) -> None:
        self._visible = Visible(agent.spaces, policy.critic_only)
        if differences := self._visible.spaces.differences(policy.acting_spaces):
            raise ConfigError(f"Agent {agent.name} has other spaces than its policy was built for: {differences}.")
        self._policy, self._sample = policy.twin(seed), sample

    def reset(self, seed: int | None = None) -> None:
        self._policy.reset(seed)

    def raw_action(self, state: AgentState, reward: float) -> Array:
        self._policy.act_on_rows(self._visible.pick(state.rows), self._sample, reward)
        return np.array(self._policy.last_raw_action)


def trained_players(
    checkpoint: Checkpoint, agent: Agent, run: Config, count: int, seeds: Seeds, *, sample: bool
) -> list[Player]:
    """`count` players for that agent, from another run's checkpoint."""
    # No code is imported on that checkpoint's word alone.
    if any(name not in (run.algo.name, run.model.encoder) for name in code_in(from_text(checkpoint.meta["config"]))):
        raise ConfigError(
            f"Agent {agent.name} cannot be played: {checkpoint.path} uses an encoder or an algorithm of its own that "
            "this run does not use."
        )
    policy = policy_in(checkpoint, agent.name if has_agents(checkpoint.meta["spaces"]) else None, trust_code=True)
    return [TrainedPlayer(policy, agent, int(seeds.at(number)), sample=sample) for number in range(count)]
