"""Playing whole games of an env with several agents."""

import math
from pathlib import Path
from statistics import fmean

import numpy as np

from asyncrl.agents.game import Game
from asyncrl.agents.players import Player, untrained_players
from asyncrl.agents.policies import fixed_agents
from asyncrl.agents.roster import Agent, has_agents
from asyncrl.agents.self_play import score
from asyncrl.config import Config
from asyncrl.config.fields import Code
from asyncrl.config.sources import names_run
from asyncrl.envs.actions import ActionDecoder
from asyncrl.envs.local import LocalEnvs
from asyncrl.errors import CheckpointError, ConfigError, Phase
from asyncrl.evaluation.messages import Episode
from asyncrl.evaluation.video import Recorder
from asyncrl.policy.agents import AgentPolicy, TrainedPlayer, trained_agents, trained_players
from asyncrl.seeds import Seeds
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint


class Matches:
    """The checkpoint's policies play their agents. `against` plays all but one side, and the sides take turns."""

    def __init__(self, checkpoint: Checkpoint, game: Game, config: Config, against: Code | None, sample: bool) -> None:
        if not has_agents(checkpoint.meta["spaces"]):
            raise ConfigError("The env has several agents, and the policy was trained on an env with a single one.")
        agents, trained = game.roster.agents, trained_agents(checkpoint)
        fixed = fixed_agents(game.roster, config)
        self._players: dict[int, Player] = {}
        self._rivals: dict[int, Player] = {}
        policies: dict[str, AgentPolicy] = {}
        groups: dict[str, list[int]] = {}
        for number, agent in enumerate(agents):
            if number in fixed:
                if not against:
                    self._players[number] = _player(fixed[number], agent, config, sample=True)
            elif name := trained.get(agent.name):
                if name not in policies:
                    policies[name] = AgentPolicy(checkpoint, agent.name, trust_code=True, encoder=config.model.encoder)
                self._players[number] = TrainedPlayer(policies[name].for_agent(agent.name), agent, 0, sample=sample)
                groups.setdefault(name, []).append(number)
            else:
                raise ConfigError(f"The run has no policy for agent {agent.name}. Name a player in agents.fixed.")
        ours = [number for group in groups.values() for number in group]
        if not ours:
            raise ConfigError("agents.fixed names every agent, which leaves none to evaluate.")
        self._sides = [ours]
        if against:
            self._sides = [*groups.values()] if len(groups) > 1 or fixed else [[number] for number in ours]
            for number, agent in enumerate(agents):
                if any(number not in side for side in self._sides):
                    self._rivals[number] = _player(against, agent, config, sample=sample)
            if not self._rivals:
                raise ConfigError("--against needs an env with at least two agents.")

    def play(self, envs: LocalEnvs, game: Game, number: int, seed: int, cap: int, recorder: Recorder | None) -> Episode:
        """The game has been reset. Its return is the mean over the side that the checkpoint plays."""
        side = self._sides[number % len(self._sides)]
        players = self._players | {agent: rival for agent, rival in self._rivals.items() if agent not in side}
        for agent, player in players.items():
            player.reset(int(Seeds(seed, (agent,))))
        decode, infos = ActionDecoder(game.spaces), []
        raw = np.zeros((1, len(game.spaces.choices) + game.spaces.continuous), np.float32)
        while game.acting and (game.built.has_limit or game.steps < cap):
            if recorder:
                recorder.capture()
            envs.heartbeat.proceed(Phase.POLICY)
            rewards = {transition.agent: transition.reward for transition in game.transitions}
            for agent in game.acting:
                state = game.agents[agent]
                if agent not in rewards:
                    players[agent].reset()
                raw[:, state.agent.raw] = players[agent].raw_action(state, rewards.get(agent, 0.0))
            envs.record(game, raw, game.rows)
            envs.step(game, decode(raw)[0], game.rows)
            ended = [each.agent for each in game.transitions if each.terminated or each.truncated]
            infos += [game.summary_of(agent)[2] for agent in ended if agent in side]
        if recorder:
            recorder.capture()
            recorder.finish()
        infos = infos or [game.summary_of(side[0])[2]]
        by_agent = {agent: total for agent, total in sorted(game.returns.items()) if agent in side or not self._rivals}
        return Episode(
            fmean([total for agent, total in by_agent.items() if agent in side] or [0.0]),
            game.steps,
            bool(game.acting),
            [fmean([x for x in values if not math.isnan(x)] or [math.nan]) for values in zip(*infos, strict=True)],
            {game.roster.names[agent]: total for agent, total in by_agent.items()},
            score(game.returns, side) if self._rivals else None,
        )


def _player(source: Code, agent: Agent, config: Config, *, sample: bool) -> Player:
    if not names_run(source):
        return untrained_players(source, 1, Seeds(0))[0]
    try:
        return trained_players(checkpoints.find(Path(source))[0], agent, config, 1, Seeds(0), sample=sample)[0]
    except CheckpointError as error:
        raise ConfigError(f"Agent {agent.name} cannot be played: {error}") from None
