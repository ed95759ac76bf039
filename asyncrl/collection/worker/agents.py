"""Gathering, in a worker, all who act in an env with several agents."""

import itertools
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from asyncrl.agents.players import Player, untrained_players
from asyncrl.agents.policies import Policies
from asyncrl.agents.self_play import Matchmaker, Opponent
from asyncrl.agents.streams import AgentStreams
from asyncrl.collection.inference.client import InferenceClient, InferenceConnection
from asyncrl.collection.worker.messages import Assignment
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.rollout.arena import Arena
from asyncrl.rollout.weights import WeightBoard
from asyncrl.rollout.writer import Acting
from asyncrl.seeds import Seeds

if TYPE_CHECKING:
    from asyncrl.collection.lineup import Lineup


def agent_streams(job: Assignment, arena: Arena, envs: range, seeds: Seeds, heartbeat: Heartbeat) -> AgentStreams:
    assert job.lineup is not None
    lineup: Lineup = pickle.loads(job.lineup)
    policies = lineup.policies
    actors = _Served(policies, arena, envs, heartbeat) if job.central else _Local(policies, arena, job, seeds)
    players = {agent: _players(lineup, agent, job, len(envs), seeds.at(0, agent)) for agent in policies.fixed}
    matchmaker = Matchmaker(policies, arena.pool, actors.opponent, len(envs), int(seeds))
    return AgentStreams(policies, arena, envs, actors.learning(), players, matchmaker)


def _players(lineup: Lineup, agent: int, job: Assignment, count: int, seeds: Seeds) -> list[Player]:
    if agent not in lineup.trained:
        return untrained_players(lineup.policies.fixed[agent], count, seeds)
    import torch

    from asyncrl.policy.agents import trained_players

    torch.set_num_threads(1)
    roster, config = lineup.policies.roster, pickle.loads(job.model)
    return trained_players(lineup.trained[agent], roster.agents[agent], config, count, seeds, sample=True)


class _Local:
    """Networks in this process. An opponent has a private copy of its snapshot."""

    def __init__(self, policies: Policies, arena: Arena, job: Assignment, seeds: Seeds) -> None:
        self._policies, self._arena, self._job, self._seeds = policies, arena, job, seeds
        self._config, self._made = pickle.loads(job.model), itertools.count(1)

    def learning(self) -> Sequence[Acting]:
        return self._actors_on(self._arena.weights)

    def opponent(self) -> Opponent:
        board = WeightBoard(self._job.arena.shapes.weights, 1, np.zeros)

        def become(place: int) -> None:
            self._arena.pool[place].read(board.publish)

        return Opponent(self._actors_on(board), become)

    def _actors_on(self, board: WeightBoard) -> list[Acting]:
        from asyncrl.policy.actor import Actor

        seeds = self._seeds.at(next(self._made))
        return [
            Actor(spec.config(self._config), spec.spaces, board, int(seeds.at(number)), prefix=f"{spec.name}/")
            for number, spec in enumerate(self._policies.learning)
        ]


class _Served:
    """Networks on the inference server, for which this process needs no torch."""

    def __init__(self, policies: Policies, arena: Arena, envs: range, heartbeat: Heartbeat) -> None:
        self._policies, self._arena, self._envs = policies, arena, envs
        self._connection = InferenceConnection(arena.inference, heartbeat)

    def learning(self) -> list[InferenceClient]:
        return [
            InferenceClient(self._connection, shared.inference, self._envs.start * len(spec.agents), number)
            for number, (spec, shared) in enumerate(zip(self._policies.learning, self._arena.policies, strict=True))
        ]

    def opponent(self) -> Opponent:
        clients = self.learning()

        def become(place: int) -> None:
            for client in clients:
                client.board = 1 + place

        return Opponent(clients, become)
