"""Agents that are not learned from: random ones and scripted ones."""

import reprlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from asyncrl import references
from asyncrl.agents.game import AgentState
from asyncrl.envs.actions import box_mapping, random_raw_action, raw_columns, with_python_ints
from asyncrl.envs.interface import takes
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.values import as_shaped
from asyncrl.errors import BadData
from asyncrl.rollout.data import Array
from asyncrl.seeds import Seeds


class Player(Protocol):
    """Plays one agent in one env."""

    def reset(self, seed: int | None = None) -> None:
        """The agent's episode begins."""

    def raw_action(self, state: AgentState, reward: float) -> Array:
        """[1, A]. `reward` is that of its last action."""


class RandomPlayer:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def reset(self, seed: int | None = None) -> None:
        if seed is not None:
            self._random = np.random.default_rng(seed)

    def raw_action(self, state: AgentState, reward: float) -> Array:
        spaces = state.agent.spaces
        return random_raw_action(spaces, state.rows[-1][0] if spaces.mask else None, self._random)


class ScriptedPlayer:
    """Calls `script(observation)`, with `agent=` and `info=` if it has such parameters."""

    def __init__(self, script: Callable[..., Any]) -> None:
        self._script = script
        self._wanted = [name for name in ("agent", "info") if takes(script, name)]

    def reset(self, seed: int | None = None) -> None:
        pass

    def raw_action(self, state: AgentState, reward: float) -> Array:
        spaces, extras = state.agent.spaces, {"agent": state.key, "info": state.info}
        action = self._script(state.observation, **{name: extras[name] for name in self._wanted})
        try:
            return _as_raw(with_python_ints(action), spaces, state.rows[-1][0] if spaces.mask else None)
        except (BadData, LookupError, TypeError) as error:
            raise BadData(f"the script for agent {state.key!r} chose {reprlib.repr(action)}: {error}") from None


def untrained_players(source: str | Callable[..., Any], count: int, seeds: Seeds) -> list[Player]:
    """`count` players for one agent. `source` is `random` or a script."""
    if source == "random":
        return [RandomPlayer(int(seeds.at(number))) for number in range(count)]
    return [ScriptedPlayer(references.load(source))] * count


def _as_raw(action: Any, spaces: Spaces, mask: Array | None) -> Array:
    """The raw sample that stands for an action, so that the journal can hold it."""
    raw = np.zeros((1, len(spaces.choices) + spaces.continuous), np.float32)
    for leaf, columns in raw_columns(spaces):
        value = action
        for key in leaf.path:
            value = value[key]
        values = as_shaped(value, leaf.shape, leaf.name)
        if leaf.kind == "Box" and np.isfinite(values).all():
            _, _, scale, centre = box_mapping(leaf)
            raw[0, columns] = (values.ravel() - centre) / np.where(scale, scale, 1)
        elif leaf.kind != "Box" and ((leaf.low <= values) & (values <= leaf.high) & (values % 1 == 0)).all():
            raw[0, columns] = (values - leaf.low).ravel()
        else:
            raise BadData(f"{leaf.name} should be {leaf.summary(bounds=True)}")
    if mask is not None:
        picks = np.cumsum([0, *spaces.choices[:-1]]) + raw[0, : len(spaces.choices)].astype(int)
        if not mask[picks].all():
            raise BadData("the action mask forbids that")
    return raw
