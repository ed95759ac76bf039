"""Asking an env what its earlier steps would have been paid, had the goal been the one that it has just achieved.

This is hindsight experience replay (Andrychowicz et al., 2017) turned round. The paper gives each step goals from
later in its episode. Here each goal is given to earlier steps, so that the answers are ready when the step is
committed and travel with it, and nobody has to wait for the episode to end or to ask the env again.
"""

import math
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncrl.envs.goals import REACH, RELABELS, Goals
from asyncrl.envs.layers import goal_method, place_of
from asyncrl.envs.local import Call
from asyncrl.envs.messages import EnvWarning
from asyncrl.envs.observations import LARGEST
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.values import as_flag, as_number
from asyncrl.errors import BadData, Fault, Phase
from asyncrl.rollout.data import Array

#: What a function that takes only batches of goals may do with a single one.
_WRONG_SHAPE = (BadData, AssertionError, AttributeError, IndexError, TypeError, ValueError)
#: A goal that is rounded to its space's dtype may fall on the other side of a threshold, so one proves nothing.
_MISMATCHES = 3


@dataclass(frozen=True)
class _Step:
    achieved: list[Array]
    desired: list[Array]
    info: dict[str, Any]


class _Question:
    """One of the env's two functions. It is given single goals, or batches of one if it turns out to need those."""

    def __init__(self, function: Callable[..., Any], goals: Goals, read: Callable[[Any], float]) -> None:
        self._function, self._assemble, self._read = function, goals.tree.assemble, read
        self._batched: bool | None = None

    async def ask(self, call: Call, step: _Step, goal: list[Array]) -> float:
        if self._batched is not None:
            return await self._ask(call, step, goal, batched=self._batched)
        try:
            answer, self._batched = await self._ask(call, step, goal, batched=False), False
        except _WRONG_SHAPE as first:
            try:
                answer, self._batched = await self._ask(call, step, goal, batched=True), True
            except _WRONG_SHAPE:
                raise first from None
        return answer

    async def _ask(self, call: Call, step: _Step, goal: list[Array], *, batched: bool) -> float:
        # Copies, as the env may compute in place.
        goals = (
            self._assemble([x[None].copy() if batched else x.copy() for x in parts]) for parts in (step.achieved, goal)
        )
        answer = await call(Phase.GOAL, self._function, *goals, np.array([step.info]) if batched else step.info)
        try:
            return self._read(answer)
        except BadData as error:
            raise BadData(str(error), place_of(self._function)) from None


class _Episode:
    """The recent steps of one env."""

    def __init__(self, find: Callable[[str], Callable[..., Any] | None], goals: Goals) -> None:
        if (reward := find("compute_reward")) is None:
            raise BadData("this env has no compute_reward, though the first one had")
        ends = find("compute_terminated")
        self.reward, self.ends = _Question(reward, goals, _as_reward), ends and _Question(ends, goals, _as_end)
        self.where = place_of(reward)
        self.steps: deque[_Step] = deque(maxlen=REACH)
        self._digest = 0

    def choose(self) -> list[int]:
        """Places in `steps`, one in each equal part of it, by a hash of the episode, so that a fault will recur."""
        step, count = self.steps[-1], len(self.steps)
        for part in (*step.achieved, *step.desired):
            self._digest = zlib.crc32(part.tobytes(), self._digest)
        phase = (self._digest * 0x9E3779B1) % 2**32 / 2**32
        return [int((k + phase) * count / RELABELS) for k in range(RELABELS)]

    def end(self) -> None:
        self.steps.clear()
        self._digest = 0


class Hindsight:
    """Relabels the steps of one process's envs, which are known by their position."""

    def __init__(self, spaces: Spaces, notify: Callable[[object], None]) -> None:
        self._goals, self._notify = Goals(spaces), notify
        self._episodes: dict[int, _Episode] = {}
        self._mismatches = 0

    def forget(self, positions: range) -> None:
        """These envs are gone."""
        for position in positions:
            self._episodes.pop(position, None)

    async def relabel(
        self,
        call: Call,
        env: Any,
        position: int,
        obs: list[Array],
        outcome: tuple[float, bool, bool],
        info: Mapping[str, Any],
        part: int = 0,
    ) -> Array:
        """The row of `Rollout.hindsight` for a step that has led to the observation in row `position` of `obs`.

        `outcome` is its reward, terminated and truncated. If `env` is a vector, `part` says which of its envs.
        """
        goals, (reward, terminated, truncated) = self._goals, outcome
        if (episode := self._episodes.get(position)) is None:
            episode = self._episodes[position] = _Episode(lambda name: goal_method(env, name, part), goals)
        achieved, desired = ([obs[k][position].copy() for k in places] for places in (goals.achieved, goals.desired))
        # The env may write its next step's values into the same dict and arrays.
        step = _Step(achieved, desired, {k: x.copy() if isinstance(x, np.ndarray) else x for k, x in info.items()})
        before = episode.steps[-1] if episode.steps else None
        row = np.zeros(1, goals.row)
        # A terminal observation that was invalid has left the one before in its place, and says nothing of the goal.
        if not (terminated and before and _same(before.achieved, achieved)):
            episode.steps.append(step)
            row[0] = (*await self._try_goal(call, episode, achieved), tuple(achieved))
            if self._mismatches < _MISMATCHES and (before is None or _same(before.desired, desired)):
                self._compare(reward, await episode.reward.ask(call, step, desired), episode.where)
        if terminated or truncated:
            episode.end()
        return row.view(np.uint8)

    async def _try_goal(self, call: Call, episode: _Episode, goal: list[Array]) -> list[tuple[float, ...]]:
        places, answers = episode.choose(), {}
        for place in dict.fromkeys(places):
            step, ends = episode.steps[place], 0.0
            reward = await episode.reward.ask(call, step, goal)
            try:
                ends = await episode.ends.ask(call, step, goal) if episode.ends else ends
            except NotImplementedError:  # the method is only that of a base class
                episode.ends = None
            answers[place] = len(episode.steps) - place, reward, ends
        return list(zip(*(answers[place] for place in places), strict=True))

    def _compare(self, paid: float, computed: float, where: str) -> None:
        if not math.isclose(paid, computed, rel_tol=1e-3, abs_tol=1e-4):
            self._mismatches += 1
            if self._mismatches == _MISMATCHES:
                warning = Fault(
                    "bad_data",
                    "has an env whose rewards are not those of its compute_reward",
                    f"a step paid {paid:.6g}, and compute_reward gives {computed:.6g} for the same goals",
                    where=where,
                    outcome="Steps with a relabelled goal get only what compute_reward gives.",
                    advice="If a wrapper changes rewards or goals, give it a compute_reward that does the same, or set "
                    "algo.relabel_goals=false.",
                )
                self._notify(EnvWarning(warning))


def _same(first: list[Array], second: list[Array]) -> bool:
    return all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))


def _as_reward(value: Any) -> float:
    if not -LARGEST <= (reward := as_number(value, "the result of compute_reward")) <= LARGEST:
        raise BadData(f"the result of compute_reward is {str(reward).replace('nan', 'NaN')}")
    return reward


def _as_end(value: Any) -> float:
    return as_flag(value, "the result of compute_terminated")
