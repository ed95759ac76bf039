"""Envs for benchmarks/agents.py that PettingZoo does not have."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

#: Kuhn poker's histories of passes and bets in which someone is to move.
OPEN = ("", "p", "b", "pb")


def kuhn_observation(card, history):
    return 4 * card + OPEN.index(history)


def kuhn_payoff(cards, history):
    """The first player's, once the history is none of `OPEN`."""
    if history.endswith("bp"):
        return 1 if history == "bp" else -1
    return (1 if history == "pp" else 2) * (1 if cards[0] > cards[1] else -1)


class Kuhn(AECEnv):
    def __init__(self):
        self.possible_agents, self.metadata = ["player_0", "player_1"], {}

    def observation_space(self, agent):
        return Discrete(12)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.agent_selection = self.possible_agents[:], "player_0"
        self.cards, self.history = self.random.permutation(3).tolist(), ""
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return kuhn_observation(self.cards[int(agent[-1])], self.history if self.history in OPEN else "")

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.history += "pb"[action]
        self.agent_selection = self.possible_agents[len(self.history) % 2]
        if self.history not in OPEN:
            payoff = kuhn_payoff(self.cards, self.history)
            self.rewards = {"player_0": payoff, "player_1": -payoff}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


class Foraging(ParallelEnv):
    """Level-Based Foraging, from the package `lbforaging`. Each agent gets the team's reward, which is at most 1."""

    def __init__(self):
        self.game = gymnasium.make("lbforaging:Foraging-8x8-2p-2f-coop-v3", disable_env_checker=True)
        self.possible_agents, self.metadata = ["forager_0", "forager_1"], {}

    def observation_space(self, agent):
        return Box(-1, 10, self.game.observation_space[0].shape)

    def action_space(self, agent):
        return self.game.action_space[0]

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict(zip(self.agents, self.game.reset(seed=seed)[0], strict=True)), {}

    def step(self, actions):
        agents = self.agents
        obs, rewards, over, truncated, _ = self.game.step([int(actions[agent]) for agent in agents])
        self.agents = [] if over or truncated else agents
        shared = (dict.fromkeys(agents, value) for value in (float(sum(rewards)), over, truncated))
        return dict(zip(agents, obs, strict=True)), *shared, {}
