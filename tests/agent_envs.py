"""PettingZoo envs that write down each transition that they give, and an algorithm that writes down those it gets."""

import asyncio
import json
import os
import random
import sys
import time
import uuid
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

AGENTS = ["red_0", "red_1", "blue"]
ROUNDS = 6


def note(kind, rows):
    with Path(f"{kind}-{os.getpid()}.jsonl").open("a") as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows))


class Books:
    """An observation is the game's number in two halves, the agent and how many moves it has made.

    red_1 joins late. Any agent may be terminated early, and the rest are truncated. Every move pays every agent.
    The reds have a masked choice, and blue has a Box and a longer observation.
    """

    def __init__(self, faults=0.0, crashes=0.0, poisoned=None, render_mode=None):
        self.possible_agents, self.metadata = AGENTS[:], {"render_modes": ["rgb_array"]}
        self.faults, self.crashes, self.poisoned, self.level = faults, crashes, poisoned, 0

    def observation_space(self, agent):
        return Box(0, 2**16, (5 if agent == "blue" else 4,))

    def action_space(self, agent):
        return Box(-1, 1, (1,)) if agent == "blue" else Discrete(3)

    def render(self):
        return np.full((16, 16, 3), self.round, np.uint8)

    def state(self):
        return np.array([*self.game, self.round], np.float32)

    def observe(self, agent):
        return np.array([*self.game, AGENTS.index(agent), self.moves[agent], *[0] * (agent == "blue")], np.float32)

    def info(self, agent):
        return {"moves": self.moves[agent], "action_mask": np.arange(3) != self.moves[agent] % 3}

    def begin(self, seed):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.game = [int(half) for half in self.np_random.integers(2**16, size=2)]
        self.agents, self.round = ["red_0", "blue"], 0
        self.moves, self.owed, self.earned = (dict.fromkeys(AGENTS, 0) for _ in range(3))
        self.chosen = {}

    def move(self, agent, action):
        assert self.action_space(agent).contains(action) and (agent == "blue" or action != self.moves[agent] % 3)
        self.chosen[agent] = float(np.sum(action))
        self.moves[agent] += 1
        pay = {other: int(self.np_random.integers(1, 4)) for other in self.agents}
        for other, reward in pay.items():
            self.owed[other] += reward
        if (luck := self.np_random.random()) < self.crashes:
            os._exit(3)
        if luck < self.faults:
            raise RuntimeError("bad luck")
        return pay

    def tell(self, agent, ending):
        """What the agent hears next: its observation, and all its reward since it last heard."""
        obs, reward = self.observe(agent), self.owed[agent]
        self.owed[agent] = 0
        self.earned[agent] += reward
        if agent in self.chosen:
            key = [*self.game, AGENTS.index(agent), self.moves[agent] - 1]
            note("given", [[key, self.chosen.pop(agent), reward, ending, self.earned[agent]]])
        if ending != "terminated" and agent == self.poisoned and self.moves[agent] == 2:
            obs[1] = np.nan
        return obs, reward

    def ending(self):
        return "terminated" if self.np_random.random() < 0.1 else "truncated" if self.round >= ROUNDS else None


class Together(Books, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {agent: self.observe(agent) for agent in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        assert list(actions) == sorted(self.agents, key=AGENTS.index)
        for agent, action in actions.items():
            self.move(agent, action)
        self.round += 1
        endings = {agent: self.ending() for agent in self.agents} | ({"red_1": None} if self.round == 2 else {})
        told = {agent: self.tell(agent, ending) for agent, ending in endings.items()}
        self.agents = [agent for agent, ending in endings.items() if not ending]
        return (
            {agent: obs for agent, (obs, _) in told.items()},
            {agent: reward for agent, (_, reward) in told.items()},
            {agent: ending == "terminated" for agent, ending in endings.items()},
            {agent: ending == "truncated" for agent, ending in endings.items()},
            {agent: self.info(agent) for agent in endings},
        )


class Awaited(Together):
    """Its `info` says how many envs of its process were in a step at once."""

    stepping = most = 0

    async def step(self, actions):
        Awaited.stepping += 1
        Awaited.most = max(Awaited.most, Awaited.stepping)
        await asyncio.sleep(random.random() / 1000)
        Awaited.stepping -= 1
        return super().step(actions)

    def info(self, agent):
        return {**super().info(agent), "at_once": Awaited.most}


class InTurn(Books, AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.endings, self.agent_selection = dict.fromkeys(AGENTS), "red_0"

    terminations = property(lambda self: {agent: self.endings[agent] == "terminated" for agent in self.agents})
    truncations = property(lambda self: {agent: self.endings[agent] == "truncated" for agent in self.agents})
    infos = property(lambda self: {agent: self.info(agent) for agent in self.agents})
    _cumulative_rewards = property(lambda self: self.owed)

    def last(self, observe=True):
        agent = self.agent_selection
        ending = self.endings[agent]
        return *self.tell(agent, ending), ending == "terminated", ending == "truncated", self.info(agent)

    def step(self, action):
        agent = self.agent_selection
        if self.endings[agent]:
            assert action is None
            self.agents.remove(agent)
        else:
            self.move(agent, action)
            self.round += self.np_random.random() < 0.5
            self.endings[agent] = self.ending()
            if self.round == 2 and not self.moves["red_1"] and "red_1" not in self.agents:
                self.agents.append("red_1")
        if self.agents:  # in any order, so an agent may move twice running or wait for long
            self.agent_selection = self.agents[self.np_random.integers(len(self.agents))]


class AwaitedInTurn(InTurn):
    async def reset(self, seed=None, options=None):
        await asyncio.sleep(0)
        super().reset(seed)

    async def step(self, action):
        await asyncio.sleep(random.random() / 1000)
        super().step(action)


class Duel(ParallelEnv):
    """Both name a number twice, and the higher total wins. The observation is a game's own number, and the round."""

    def __init__(self, zero_sum=True):
        self.possible_agents, self.metadata, self.zero_sum = ["player_0", "player_1"], {}, zero_sum

    def observation_space(self, agent):
        return Box(0, 1, (2,))

    def action_space(self, agent):
        return Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents, self.lead, self.round = self.possible_agents[:], 0, 0
        self.game = uuid.uuid4().int % 2**24 / 2**24
        return self.observations(), {}

    def observations(self):
        return {agent: np.array([self.game, self.round / 2], np.float32) for agent in self.possible_agents}

    def step(self, actions):
        self.lead, self.round = self.lead + actions["player_0"] - actions["player_1"], self.round + 1
        result = float(np.sign(self.lead)) * (over := self.round == 2)
        self.agents = [] if over else self.agents
        rewards = {"player_0": result, "player_1": -result if self.zero_sum else result}
        return self.observations(), rewards, dict.fromkeys(rewards, over), dict.fromkeys(rewards, False), {}


class SlowDuel(Duel):
    def step(self, actions):
        time.sleep(0.001)
        *results, _ = super().step(actions)
        return *results, {agent: {"torch": "torch" in sys.modules} for agent in actions}


def first_allowed(observation, info):
    return int(np.argmax(info["action_mask"]))
