"""Which policy acts for which agent, and what that policy observes. Decisions only."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from asyncrl.agents.roster import Roster
from asyncrl.envs.spaces import Description, Spaces
from asyncrl.errors import ConfigError

if TYPE_CHECKING:  # pydantic is slow to import, and every worker imports this
    from asyncrl.config import Config
    from asyncrl.config.fields import Code

#: The keys that a policy's observation may have beside the agent's own.
IDENTITY, STATE = "agent_id", "global_state"
_WITH_A_CRITIC = ("ppo", "impala", "a2c")
_LARGEST_AUTO_STATE = 1024
_AUTO_SELF_PLAY = 0.2
#: With its usual settings, PPO soon plays one line of a board game only, and circles round a mixed equilibrium.
#: A game's result says little about any one move, so the critic counts for more here, and has more room. With next to
#: no discount, a player that is ahead sees no reason to take a win now.
_PPO_IN_A_DUEL = {
    "algo.entropy_weight": 0.15,
    "algo.gamma": 0.95,
    "algo.gae_lambda": 0.5,
    "model.activation": "relu",
    "model.grid_cnn": "wide",
}
_AT_LOW_EFFORT: dict[str, Any] = {"algo.epochs": 2, "model.hidden": [256, 256]}


class PolicySpec:
    """A policy's `spaces` are those of its agents, with their number if there are several, and any central state."""

    def __init__(self, name: str, agents: list[int], roster: Roster, state: Description | None) -> None:
        self.name, self.agents, self.central = name, agents, state is not None
        self.shared = len(agents) > 1
        self.spaces = self.own = roster.agents[agents[0]].spaces
        if self.shared or state:
            own = self.own.observation.description
            items = own["items"] if own["kind"] == "Dict" else [["observation", own]]
            if taken := {IDENTITY, STATE} & {key for key, _ in items}:
                raise ConfigError(
                    f"An agent's observation has the key {taken.pop()!r}, which asyncrl needs. Rename it."
                )
            identity = {"kind": "Discrete", "shape": [], "dtype": "int64", "low": 0, "high": len(agents) - 1}
            items = [*[[IDENTITY, identity]] * self.shared, *items, *[[STATE, state]] * self.central]
            self.spaces = Spaces({**self.own.description, "observation": {"kind": "Dict", "items": items}})

    def config(self, run: Config) -> Config:
        """The run's settings as this policy's algorithm sees them: each agent in each env is one env to it."""
        critic_only = [*run.model.critic_only, *[STATE] * self.central]
        return run.updated({"env.count": run.env.count * len(self.agents), "model.critic_only": critic_only})


class Policies:
    """Every agent either has one of the `learning` policies, or is `fixed`. Agents go by their place in the roster."""

    def __init__(self, description: Description, config: Config) -> None:
        self.roster = roster = Roster(description)
        settings = config.agents
        self.fixed = fixed_agents(roster, config)
        if len(self.fixed) == len(roster.agents):
            raise ConfigError("agents.fixed names every agent, which leaves none to train.")
        groups = self._by_kind() if config.is_auto("agents.policies") else self._as_given(settings.policies)
        central = self._wants_central(config) if config.is_auto("agents.critic") else settings.critic == "central"
        if central and config.algo.name == "dqn":
            raise ConfigError("agents.critic=central needs a critic apart from the actor, and dqn has none.")
        state = (roster.state or _all_observations(description)) if central else None
        self.learning = [PolicySpec(name, agents, roster, state) for name, agents in groups.items()]
        self.central = central
        #: The groups of agents that play each other: the policies, or the agents if there is only one policy.
        self.sides = [*groups.values()] if len(groups) > 1 else [[agent] for agent in self.learning[0].agents]
        #: With `auto`, self-play begins only once the game has shown itself to be zero-sum.
        self.only_if_zero_sum = config.is_auto("agents.self_play")
        if self.only_if_zero_sum:
            duel = len(roster.agents) == 2 and not self.fixed and not config.deterministic
            self.self_play = _AUTO_SELF_PLAY if duel else 0.0
        else:
            self.self_play = settings.self_play
            if self.self_play and len(self.sides) < 2:
                raise ConfigError("agents.self_play needs two agents that learn, and there is one.")

    def defaults(self, config: Config) -> dict[str, Any]:
        """Defaults that differ from the algorithm's own."""
        duel = self.roster.turn_based and len(self.roster.agents) == 2 and not self.fixed
        discrete = not any(policy.own.continuous for policy in self.learning)
        if not (duel and discrete and config.algo.name == "ppo"):
            return {}
        return _PPO_IN_A_DUEL | (_AT_LOW_EFFORT if config.get("algo.effort") == "low" else {})

    def settings(self) -> dict[str, Any]:
        """What `auto` came to, which a resume must keep."""
        policies = {policy.name: self.names_in(policy) for policy in self.learning}
        return {"agents.policies": policies, "agents.critic": "central" if self.central else "own"}

    def names_in(self, policy: PolicySpec) -> list[str]:
        return [self.roster.names[agent] for agent in policy.agents]

    def summary(self) -> str:
        parts = [f"Policy {policy.name} acts for {_listed(self.names_in(policy))}." for policy in self.learning]
        if self.fixed:
            parts.append(f"Fixed: {_listed([self.roster.names[agent] for agent in self.fixed])}.")
        if self.central:
            parts.append(f"Critics also see {'state()' if self.roster.state else 'the observations of all agents'}.")
        if self.self_play:
            condition = ", if the game proves zero-sum" if self.only_if_zero_sum else ""
            parts.append(f"{self.self_play:.0%} of games are against earlier versions{condition}.")
        return " ".join(parts)

    def _by_kind(self) -> dict[str, list[int]]:
        kinds: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        for number, agent in enumerate(self.roster.agents):
            if number not in self.fixed:
                kinds[re.sub(r"[\W_]*\d+$", "", agent.name) or "agent", repr(agent.spaces.description)].append(number)
        stems = [stem for stem, _ in kinds]
        names = self.roster.names
        return {stem if stems.count(stem) == 1 else names[agents[0]]: agents for (stem, _), agents in kinds.items()}

    def _as_given(self, given: dict[str, list[str]]) -> dict[str, list[int]]:
        roster, groups = self.roster, {}
        for name, patterns in given.items():
            agents = [x for x in _matching(roster, patterns, f"agents.policies.{name}") if x not in self.fixed]
            for agent in agents:
                if differences := roster.agents[agent].spaces.differences(roster.agents[agents[0]].spaces):
                    raise ConfigError(
                        f"{roster.names[agent]} cannot share the policy {name} with {roster.names[agents[0]]}, as its "
                        f"{differences}. Give them separate policies."
                    )
            if agents:
                groups[name] = agents
        for agent, name in enumerate(roster.names):
            owners = [policy for policy, agents in groups.items() if agent in agents]
            if agent not in self.fixed and len(owners) != 1:
                found = f"is in {' and '.join(owners)}" if owners else "is in none, nor in agents.fixed"
                raise ConfigError(f"agents.policies must give each agent one policy, and {name} {found}.")
        return groups

    def _wants_central(self, config: Config) -> bool:
        """Where the env offers a state that costs little."""
        state = self.roster.state
        if state is None or self.roster.turn_based or len(self.roster.agents) == 1:
            return False
        small = len(state["shape"]) == 1 and state["shape"][0] <= _LARGEST_AUTO_STATE
        return small and config.algo.name in _WITH_A_CRITIC


def fixed_agents(roster: Roster, config: Config) -> dict[int, Code]:
    """Who plays each agent that does not learn."""
    fixed = config.agents.fixed.items()
    return {agent: player for pattern, player in fixed for agent in _matching(roster, [pattern], "agents.fixed")}


def _matching(roster: Roster, patterns: Iterable[str], key: str) -> list[int]:
    names, found = roster.names, set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise ConfigError(f"{key}: {pattern!r} matches no agent. The env has {_listed(names)}.")
        found.update(matches)
    return [number for number, name in enumerate(names) if name in found]


def _all_observations(description: Description) -> Description:
    size = sum(leaf.size for leaf in Spaces(description).observation.leaves)
    return {"kind": "Box", "shape": [size], "dtype": "float32", "low": -float("inf"), "high": float("inf")}


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 6 else f"{', '.join(names[:3])} and {len(names) - 3} more"
