"""Choosing the moves in one worker's games, and writing what came of them into each agent's stream."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncrl.agents.columns import PolicyColumns
from asyncrl.agents.game import Game
from asyncrl.agents.players import Player
from asyncrl.agents.policies import Policies
from asyncrl.agents.self_play import Match, Matchmaker, Opponent
from asyncrl.envs.actions import ActionDecoder
from asyncrl.envs.journal import Fingerprint
from asyncrl.rollout.arena import Arena
from asyncrl.rollout.data import Array
from asyncrl.rollout.writer import Acting


@dataclass(eq=False)
class RunningGame:
    """An env that is up. `raw` and `actions` are its next step, as the journal and the env take it."""

    game: Game
    position: int
    fingerprint: Fingerprint
    raw: Array
    actions: dict[str, Any] = field(default_factory=dict)
    match: Match | None = None
    begun: bool = False

    def opponent_for(self, agent: int) -> Opponent | None:
        """The earlier version that plays this agent, if one does."""
        return self.match.opponent if self.match and agent not in self.match.side else None


class AgentStreams:
    """A driver calls `begin` after each reset, and for each step `hand_in`, `act`, `ask_players` and `commit`.

    A slot's columns may be any policy's, and each is marked with whose it is. The envs' own counters in shared memory
    count their steps and games, and the agents' steps that were handed in.
    """

    def __init__(
        self,
        policies: Policies,
        arena: Arena,
        envs: range,
        actors: Sequence[Acting],
        players: dict[int, list[Player]],
        matchmaker: Matchmaker,
    ) -> None:
        """`players` has, for each fixed agent, one for each env."""
        self._arena, self._envs, self._players, self._matchmaker = arena, envs, players, matchmaker
        self._agents, self._central = policies.roster.agents, policies.central
        self._policies = [
            PolicyColumns(number, spec, arena, envs, actor)
            for number, (spec, actor) in enumerate(zip(policies.learning, actors, strict=True))
        ]
        #: By agent: its policy, and its place among that policy's agents.
        self._policy_of = {
            agent: (policy, place)
            for policy, spec in zip(self._policies, policies.learning, strict=True)
            for place, agent in enumerate(spec.agents)
        }
        self._decoders = {agent: ActionDecoder(self._agents[agent].spaces) for agent in players}
        self._slot: Sequence[int] = ()
        #: By position: the steps of the envs that this process has had there.
        self.steps_taken = [0] * len(envs)

    def pin(self, version: int | None) -> None:
        for policy in self._policies:
            policy.actor.pin(version)

    def take_slot(self, columns: Sequence[int]) -> None:
        self._slot = columns

    @property
    def room(self) -> int:
        return len(self._slot)

    def hand_in(self) -> bool:
        """Whether the slot still has room. If so, no column is full, and every agent can act."""
        for policy in self._policies:
            if moved := policy.hand_in(self._slot):
                self._arena.rollouts.envs[list(self._slot[:moved])] = policy.number
                self._arena.open_columns.handed_in[self._envs.start] += moved * policy.writer.length
                self._slot = self._slot[moved:]
        return bool(self._slot)

    def begin(self, env: RunningGame) -> None:
        state = env.game.state() if self._central else None
        env.begun, env.match = True, self._matchmaker.begin()
        self._start_streams(env, state)

    def act(self, envs: Iterable[RunningGame]) -> None:
        """Ask each network once, for all the agents whose move it is."""
        asked: dict[tuple[PolicyColumns, Opponent | None], list[tuple[int, RunningGame, int]]] = defaultdict(list)
        for env in envs:
            for agent in env.game.acting:
                if found := self._policy_of.get(agent):
                    policy, place = found
                    asked[policy, env.opponent_for(agent)].append((env.position * policy.width + place, env, agent))
        for (policy, opponent), movers in asked.items():
            which = np.array([stream for stream, _, _ in movers])
            if opponent:
                raw = policy.act_unrecorded(which, opponent.actors[policy.number])
            else:
                raw = policy.writer.act(which, policy.actor)
            for (_, env, agent), row, action in zip(movers, raw, policy.decode(raw), strict=True):
                env.raw[0, self._agents[agent].raw] = row
                env.actions[self._agents[agent].name] = action

    def ask_players(self, env: RunningGame) -> None:
        """Add the moves of the fixed agents."""
        if not self._players:
            return
        game = env.game
        rewards = {transition.agent: transition.reward for transition in game.transitions}
        for agent in game.acting:
            if players := self._players.get(agent):
                if agent not in rewards:
                    players[env.position].reset()
                raw = players[env.position].raw_action(game.agents[agent], rewards.get(agent, 0.0))
                env.raw[:, self._agents[agent].raw] = raw
                env.actions[self._agents[agent].name] = self._decoders[agent](raw)[0]

    def commit(self, env: RunningGame) -> None:
        """The game has accepted a step. If that ended it, it is no longer `begun`."""
        game, counters = env.game, self._arena.open_columns
        state = game.state() if self._central else None
        if not game.acting:
            self._matchmaker.end(env.match, game.returns)
        self._write_transitions(env, state)
        self.steps_taken[env.position] += 1
        counters.steps[game.index] += 1
        if game.acting:
            self._start_streams(env, state)
        else:
            counters.episodes[game.index] += 1
            env.begun = False

    def drop(self, env: RunningGame) -> None:
        """A fault has cut the game. Its agents' pending transitions are never committed."""
        self._matchmaker.end(env.match, None)

    def _write_transitions(self, env: RunningGame, state: Array | None) -> None:
        game = env.game
        for agent, reward, terminated, truncated in game.transitions:
            if not (found := self._policy_of.get(agent)):
                continue
            policy, place = found
            stream = env.position * policy.width + place
            policy.observe(stream, game.agents[agent], state)
            if env.opponent_for(agent):
                policy.opponent_memory[stream, -1:] = reward
                continue
            if terminated or truncated:
                total_reward, length, infos = game.summary_of(agent)
                policy.writer.end_episode(
                    stream, terminated, total_reward, length, infos + self._matchmaker.take_result()
                )
            policy.writer.commit(slice(stream, stream + 1), [reward])

    def _start_streams(self, env: RunningGame, state: Array | None) -> None:
        """For the agents whose first move comes next. The writer marks where a fault cut their last episode."""
        for agent in env.game.acting:
            if not env.game.agents[agent].length and (found := self._policy_of.get(agent)):
                policy, place = found
                stream = env.position * policy.width + place
                policy.observe(stream, env.game.agents[agent], state)
                if env.opponent_for(agent):
                    policy.opponent_memory[stream] = 0
                else:
                    policy.writer.start_stream(stream)
