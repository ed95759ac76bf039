"""Giving a worker's driver all who act in an env with several agents."""

from __future__ import annotations

from asyncrl.agents.driver import AgentsDriver
from asyncrl.agents.policies import Policies
from asyncrl.agents.self_play import Matchmaker
from asyncrl.config import Config
from asyncrl.envs.spaces import Spaces
from asyncrl.policy.actor import Actor
from asyncrl.policy.agents import fixed_players
from asyncrl.rollout.arena import Arena, ArenaPlan
from asyncrl.rollout.weights import WeightBoard
from asyncrl.rollout.writer import Acting
from asyncrl.seeds import Seeds


def attach_agents(
    driver: AgentsDriver, config: Config, spaces: Spaces, plan: ArenaPlan, arena: Arena, envs: int, seeds: Seeds
) -> None:
    policies = Policies(spaces.description, config)
    made: list[WeightBoard] = []

    def actors_on(board: WeightBoard) -> list[Acting]:
        made.append(board)
        return [
            Actor(spec.config(config), spec.spaces, board, int(seeds.at(len(made), number)), prefix=f"{spec.name}/")
            for number, spec in enumerate(policies.learning)
        ]

    players = {
        agent: fixed_players(source, policies.roster.agents[agent], config, envs, seeds.at(0, agent), sample=True)
        for agent, source in policies.fixed.items()
    }
    matchmaker = Matchmaker(policies, arena.pool, plan.shapes.weights, actors_on, envs, int(seeds))
    driver.attach(policies, arena, actors_on(arena.weights), players, matchmaker)
