"""The agents of an env, with the spaces of each."""

from dataclasses import dataclass

import numpy as np

from asyncrl.envs.spaces import Description, Spaces
from asyncrl.rollout.data import Array


def has_agents(description: Description) -> bool:
    return "agents" in description


@dataclass(frozen=True, eq=False)
class Agent:
    """`leaves`, `mask` and `raw` are its part of the env's observation leaves, action mask and raw action."""

    name: str
    spaces: Spaces
    leaves: slice
    mask: slice
    raw: Array

    def rows_in(self, rows: list[Array]) -> list[Array]:
        """Views of its own part of the env's rows."""
        return [*rows[self.leaves], rows[-1][:, self.mask]] if self.spaces.mask else rows[self.leaves]


class Roster:
    """The env as a whole has Dict spaces with a key for each agent, so timing, `check` and the journal see one env."""

    def __init__(self, description: Description) -> None:
        facts = description["agents"]
        self.turn_based: bool = facts["turn_based"]
        #: The Box that `state()` gives, if the env has one.
        self.state: Description | None = facts["state"]
        self.agents: list[Agent] = []
        leaf = mask = choice = 0
        number = len(Spaces(description).choices)
        items = zip(description["observation"]["items"], description["action"]["items"], facts["masks"], strict=True)
        for (name, observation), (_, action), source in items:
            own = Spaces({"observation": observation, "action": action, "mask": source, "edition": facts["edition"]})
            leaves = slice(leaf, leaf := leaf + len(own.observation.leaves))
            masks = slice(mask, mask := mask + sum(own.choices))
            choices = range(choice, choice := choice + len(own.choices))
            numbers = range(number, number := number + own.continuous)
            self.agents.append(Agent(name, own, leaves, masks, np.array([*choices, *numbers], int)))
        self.names = [agent.name for agent in self.agents]


def join(own: dict[str, Spaces], edition: int, *, turn_based: bool, state: Description | None) -> Description:
    """The description that `Roster` reads."""
    masks = [spaces.mask for spaces in own.values()]
    return {
        "observation": {"kind": "Dict", "items": [[name, x.observation.description] for name, x in own.items()]},
        "action": {"kind": "Dict", "items": [[name, x.action.description] for name, x in own.items()]},
        "mask": "info" if any(masks) else None,
        "edition": edition,
        "agents": {"masks": masks, "turn_based": turn_based, "state": state, "edition": edition},
    }
