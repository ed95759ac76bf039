"""The loop for envs with several agents: one call to each policy, then one step of each env."""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncrl.agents.columns import PolicyColumns
from asyncrl.agents.game import Game
from asyncrl.agents.players import Player
from asyncrl.agents.policies import Policies
from asyncrl.agents.self_play import Match, Matchmaker, Opponent
from asyncrl.envs.actions import ActionDecoder
from asyncrl.envs.calls import make_call, packed
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.journal import Fingerprint
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.messages import Answers, EnvCall, EnvRules
from asyncrl.envs.recovery import Recovery
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import Fault, Phase
from asyncrl.process.serve import fault_from
from asyncrl.rollout.arena import Arena
from asyncrl.rollout.data import Array
from asyncrl.rollout.writer import Acting


@dataclass(eq=False)
class _Running:
    """An env that is up. `raw` and `actions` are its next step, as the journal and the env take it."""

    game: Game
    position: int
    fingerprint: Fingerprint
    raw: Array
    actions: dict[str, Any] = field(default_factory=dict)
    match: Match | None = None
    begun: bool = False


class AgentsDriver:
    """Takes the place of a `Driver`. A slot's columns may be any policy's, and each is marked with whose it is.

    The envs' own counters in shared memory count their steps and games, and the agents' steps that were handed in.
    """

    def __init__(
        self, local: LocalEnvs, indices: range, spaces: Spaces, rules: EnvRules, notify: Callable[[object], None]
    ) -> None:
        self._local, self._heartbeat = local, local.heartbeat
        self._indices, self._spaces, self.rules = indices, spaces, rules
        self._recovery = Recovery(local, len(indices), rules.restart_backoff_s, notify)
        self._width = len(spaces.choices) + spaces.continuous
        local.allot(indices, self._width)
        self._running: dict[int, _Running] = {}
        self._steps = [0] * len(indices)

    def start(self, first: tuple[CheckedEnv, list[Array]] | None) -> None:
        if first:
            self._take(*first)
        self._recovery.down = {range(index, index + 1): 0.0 for index in self._indices[bool(first) :]}

    def build(self, *, until_all_are_up: bool) -> None:
        self._rebuild_due()
        while until_all_are_up and self._recovery.down:
            self._recovery.wait()
            self._rebuild_due()

    def attach(
        self,
        policies: Policies,
        arena: Arena,
        actors: list[Acting],
        players: dict[int, list[Player]],
        matchmaker: Matchmaker,
    ) -> None:
        """`players` has, for each fixed agent, one for each env."""
        self._arena, self._central, self._players, self._matchmaker = arena, policies.central, players, matchmaker
        self._agents = policies.roster.agents
        self._policies = [
            PolicyColumns(number, spec, arena, self._indices, actor)
            for number, (spec, actor) in enumerate(zip(policies.learning, actors, strict=True))
        ]
        #: By agent: its policy, and its place among that policy's agents.
        self._policy_of = {
            agent: (policy, place)
            for policy, spec in zip(self._policies, policies.learning, strict=True)
            for place, agent in enumerate(spec.agents)
        }
        self._decoders = {agent: ActionDecoder(self._agents[agent].spaces) for agent in players}

    def fill(self, slot: Sequence[int], version: int | None) -> None:
        """Step the envs until each of these places holds a full column."""
        for policy in self._policies:
            policy.actor.pin(version)
        while slot := self._hand_in(slot):
            self._rebuild_due()
            if not self._running:
                self._recovery.wait()
                continue
            for env in [env for env in self._running.values() if not env.begun]:
                self._guarded(env, self._begin)
            self._heartbeat.proceed(Phase.POLICY)
            self._act()
            for env in list(self._running.values()):
                self._guarded(env, self._step)

    def call(self, call: EnvCall) -> Answers:
        """Make the user's call on each env that is up. An error in it is that env's answer, and no fault."""
        answers: Answers = dict.fromkeys(self._indices)
        for index, env in self._running.items():
            if call.kind != "get_attr":
                self._local.journal.note(index, call)
            try:
                answers[index] = packed(self._local.call(Phase.CALL, index, make_call, call, env.game.env))
            except Exception as error:
                answers[index] = fault_from(error, self._heartbeat.read())
        if call.remember and not any(isinstance(answer, Fault) for answer in answers.values()):
            self._local.remembered.pop(call.key, None)
            self._local.remembered[call.key] = call
        return answers

    def idle(self, channel: socket.socket) -> None:
        pass

    def stop(self) -> None:
        pass

    def _hand_in(self, slot: Sequence[int]) -> Sequence[int]:
        """Returns what is left of the slot. If anything is, no column is full, so every agent has room to act."""
        for policy in self._policies:
            if moved := policy.hand_in(slot):
                self._arena.rollouts.envs[list(slot[:moved])] = policy.number
                self._arena.open_columns.handed_in[self._indices.start] += moved * policy.writer.length
                slot = slot[moved:]
        return slot

    def _act(self) -> None:
        """Ask each network once, for all the agents whose move it is."""
        asked: defaultdict[tuple[PolicyColumns, Opponent | None], list[tuple[int, _Running, int]]] = defaultdict(list)
        for env in self._running.values():
            for agent in env.game.acting:
                if found := self._policy_of.get(agent):
                    policy, place = found
                    asked[policy, _opponent(env, agent)].append((env.position * policy.width + place, env, agent))
        for (policy, opponent), movers in asked.items():
            which = np.array([stream for stream, _, _ in movers])
            if opponent:
                raw = policy.act_unrecorded(which, opponent.actors[policy.number])
            else:
                raw = policy.writer.act(which, policy.actor)
            for (_, env, agent), row, action in zip(movers, raw, policy.decode(raw), strict=True):
                env.raw[0, self._agents[agent].raw] = row
                env.actions[self._agents[agent].name] = action

    def _step(self, env: _Running) -> None:
        local, game, counters = self._local, env.game, self._arena.open_columns
        if self._players:
            self._ask_players(env)
        local.journal.record(slice(env.position, env.position + 1), env.raw, env.fingerprint())
        game.accept_step(local.raw_step(game, env.actions), game.rows, 0)
        state = game.state() if self._central else None
        if not game.acting:
            self._matchmaker.end(env.match, game.returns)
        self._commit(env, state)
        self._steps[env.position] += 1
        counters.steps[game.index] += 1
        if game.acting:
            self._start_streams(env, state)
        else:
            counters.episodes[game.index] += 1
            env.begun, env.match = False, None
            local.journal.mark(game.index, game.innermost)
            game.accept_reset(local.call(Phase.RESET, game.index, game.env.reset, seed=None), game.rows, 0)

    def _ask_players(self, env: _Running) -> None:
        """A script is the user's code, so it runs under the step's deadline, and its error is the env's fault."""
        game = env.game
        self._heartbeat.enter(Phase.STEP, game.index, game.steps + 1)
        rewards = {transition.agent: transition.reward for transition in game.transitions}
        for agent in game.acting:
            if players := self._players.get(agent):
                if agent not in rewards:
                    players[env.position].reset()
                raw = players[env.position].raw_action(game.agents[agent], rewards.get(agent, 0.0))
                env.raw[:, self._agents[agent].raw] = raw
                env.actions[self._agents[agent].name] = self._decoders[agent](raw)[0]

    def _commit(self, env: _Running, state: Array | None) -> None:
        game = env.game
        for agent, reward, terminated, truncated in game.transitions:
            if not (found := self._policy_of.get(agent)):
                continue
            policy, place = found
            stream = env.position * policy.width + place
            policy.observe(stream, game.agents[agent], state)
            if _opponent(env, agent):
                policy.opponent_memory[stream, -1:] = reward
                continue
            if terminated or truncated:
                total_reward, length, infos = game.summary_of(agent)
                policy.writer.end_episode(
                    stream, terminated, total_reward, length, infos + self._matchmaker.take_result()
                )
            policy.writer.commit(slice(stream, stream + 1), [reward])

    def _begin(self, env: _Running) -> None:
        self._heartbeat.enter(Phase.RESET, env.game.index)
        state = env.game.state() if self._central else None
        self._heartbeat.enter(Phase.MODEL)
        env.begun, env.match = True, self._matchmaker.begin()
        self._start_streams(env, state)

    def _start_streams(self, env: _Running, state: Array | None) -> None:
        """For the agents whose first move comes next. The writer marks where a fault cut their last episode."""
        for agent in env.game.acting:
            if not env.game.agents[agent].length and (found := self._policy_of.get(agent)):
                policy, place = found
                stream = env.position * policy.width + place
                policy.observe(stream, env.game.agents[agent], state)
                if _opponent(env, agent):
                    policy.opponent_memory[stream] = 0
                else:
                    policy.writer.start_stream(stream)

    def _guarded(self, env: _Running, work: Callable[[_Running], None]) -> None:
        """Whatever the env raises costs that env alone. Its agents' pending transitions are dropped."""
        try:
            work(env)
        except BaseException as error:
            fault = self._recovery.describe(error)
            if fault.phase == Phase.MODEL:
                raise
            del self._running[env.game.index]
            self._matchmaker.end(env.match, None)
            self._recovery.report(env.game.indices, fault, self._steps[env.position])
            self._recovery.discard(env.game.indices, error)

    def _rebuild_due(self) -> None:
        if self._recovery.down:
            self._recovery.rebuild_due(
                lambda envs: self._take(*self._local.open(envs.start)),
                lambda envs: self._steps[envs.start - self._indices.start],
            )

    def _take(self, game: CheckedEnv, rows: list[Array]) -> None:
        game.require(self._spaces)
        assert isinstance(game, Game)
        raw = np.zeros((1, self._width), np.float32)
        self._running[game.index] = _Running(game, game.index - self._indices.start, Fingerprint(rows), raw)


def _opponent(env: _Running, agent: int) -> Opponent | None:
    """The earlier version that plays this agent, if one does."""
    return env.match.opponent if env.match and agent not in env.match.side else None
