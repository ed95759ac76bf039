"""A PettingZoo env, parallel or turn-based, with everything that it returns checked."""

import contextlib
import inspect
import reprlib
from collections.abc import Awaitable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from asyncrl.agents.roster import Agent, Roster, join
from asyncrl.envs.build import Built
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.describe import describe, describe_env
from asyncrl.envs.infos import InfoReader
from asyncrl.envs.layers import AgentsWrapper, is_turn_based, layers
from asyncrl.envs.observations import LARGEST, Observations
from asyncrl.envs.spaces import Description, Spaces
from asyncrl.envs.values import as_flag, as_info, as_number, as_shaped
from asyncrl.errors import BadData, ConfigError
from asyncrl.rollout.data import Array

#: The result of a step that the game has already taken in.
_HEARD = object()


class Transition(NamedTuple):
    """What came of an agent's last action. Its `rows` hold the observation that followed."""

    agent: int
    reward: float
    terminated: bool
    truncated: bool


@dataclass(eq=False)
class AgentState:
    """One agent in one env. `total_reward` and `length` are those of its current or latest episode."""

    number: int
    key: Any
    agent: Agent
    observations: Observations
    infos: InfoReader
    rows: list[Array]
    #: It has acted, and has not yet heard what came of that.
    pending: bool = False
    finished: bool = True
    total_reward: float = 0.0
    length: int = 0
    #: The newest, as the env gave them.
    observation: Any = None
    info: Any = None


class _Moves(AgentsWrapper):
    """Takes actions by agents' names, and passes on those of the agents whose move it is."""

    def __init__(self, env: Any, game: Game) -> None:
        self.env, self._game = env, game

    def step(self, actions: Mapping[str, Any]) -> Any:
        game = self._game
        movers = [game.agents[number] for number in game.acting]
        if game.roster.turn_based:
            moved = self.env.step(actions[movers[0].agent.name])
            return self._with_passes(moved) if moved is not None and inspect.isawaitable(moved) else moved
        return self.env.step({each.key: actions[each.agent.name] for each in movers})

    async def _with_passes(self, moved: Awaitable[Any]) -> object:
        """The passes of finished agents must be awaited too, so the game hears of the step from in here."""
        await moved
        for passing in self._game.hear_step(None):
            await passing
        return _HEARD

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


class Game(CheckedEnv):
    """After a reset or a step, `transitions` are those that it completed, and `acting` are the agents who move next.

    A turn-based agent's transition is completed at its next turn, with all the reward that it gathered since. Seen as
    one env, its episode ends when no agent is left, and its return is the mean over agents.
    """

    def __init__(self, built: Built, index: int, first_reset: Any) -> None:
        self._must_await = is_turn_based(built.env) and any(
            inspect.iscoroutinefunction(layer.step) for layer in layers(built.env)
        )
        self.env, self.steps = built.env, 0
        spaces = Spaces(self._describe(built, first_reset))
        super().__init__(built, index, first_reset, spaces)
        self.env, self.roster = _Moves(built.env, self), Roster(spaces.description)
        self.agents = [
            AgentState(i, key, agent, Observations(agent.spaces), InfoReader(built.info_keys, built.info_sums), [])
            for i, (key, agent) in enumerate(zip(built.env.possible_agents, self.roster.agents, strict=True))
        ]
        self._by_key = {each.key: each for each in self.agents}
        self._blank, self.rows = spaces.new_rows(1), list[Array]()
        self.acting: list[int] = []
        self.transitions: list[Transition] = []
        #: Each agent's reward over the whole game, which is more than one episode of its own if it has joined twice.
        self.returns: dict[int, float] = {}

    def accept_reset(self, result: Any, rows: list[Array], i: int) -> None:
        """`rows` must be this env's alone, and the same in each step."""
        if rows is not self.rows:
            self.rows = rows
            for each in self.agents:
                each.rows = each.agent.rows_in(rows)
        for row, blank in zip(rows, self._blank, strict=True):
            row[:] = blank
        for each in self.agents:
            each.pending, each.finished = False, True
        self.steps, self.returns, self.acting, self.transitions = 0, {}, [], []
        try:
            if self.roster.turn_based:
                for _ in self._next_turn():
                    if self._must_await:
                        raise BadData("the agent whose turn is first has already finished")
            else:
                obs, infos = _dicts(result, "reset", ("observations", "infos"))
                for each in map(self._find, self.built.env.agents):
                    self._hear(each, obs.get(each.key), 0.0, False, False, infos.get(each.key))
            if not self.acting:
                raise BadData("no agent is in play")
        except BadData as error:
            self.refuse(str(error))

    def accept_step(self, result: Any, rows: list[Array], i: int) -> tuple[float, bool, bool]:
        """Returns the mean reward of the transitions, and whether the game is over."""
        if result is not _HEARD:
            if self._must_await:
                self.refuse("step() is a coroutine, and a wrapper around it did not return it. Leave that wrapper out")
            if result is not None and inspect.iscoroutine(result):
                self.refuse("step() returned something to await. Declare it `async def`")
            for _ in self.hear_step(result):
                pass
        if not self.acting:
            self.total_reward = fmean(self.returns.values())
        reward = sum([transition.reward for transition in self.transitions]) / max(1, len(self.transitions))
        return reward, not self.acting, False

    def hear_step(self, result: Any) -> Iterator[Any]:
        """Take in what came of a step. Yields the result of each pass that it makes, which may have to be awaited."""
        self.steps += 1
        for number in self.acting:
            self.agents[number].pending = True
        self.acting, self.transitions = [], []
        try:
            if self.roster.turn_based:
                yield from self._next_turn()
            else:
                self._all_moved(result)
            if not self.acting and (left := next((each for each in self.agents if each.pending), None)):
                raise BadData(f"agent {left.key!r} left the game, and was neither terminated nor truncated")
        except BadData as error:
            self.refuse(str(error))

    def check_values(self, rows: list[Array], i: int) -> None:
        """Each agent's were checked as they came."""

    def summary_of(self, number: int) -> tuple[float, int, list[float]]:
        """The return, the length and the logged `info` values of an agent's episode that has just ended."""
        each = self.agents[number]
        return each.total_reward, each.length, each.infos.finish_episode(each.info)

    def state(self) -> Array | None:
        """What a central critic sees: `state()`, or else all agents' newest observations. None if it has gone."""
        if (space := self.roster.state) is None:
            gone = {each.number for each in self.agents if each.finished} - {x.agent for x in self.transitions}
            parts = [
                blank if each.number in gone else row
                for each in self.agents
                for row, blank in zip(self.rows[each.agent.leaves], self._blank[each.agent.leaves], strict=True)
            ]
            return np.concatenate(parts, axis=None, dtype=np.float32)
        try:
            state = as_shaped(self.built.env.state(), tuple(space["shape"]), "state()")
            if not (np.abs(state) <= LARGEST).all():
                raise BadData("state() holds a NaN or an infinity")
        except Exception as error:
            if not self.acting:  # an env has no reason to keep a state once its game is over
                return None
            if isinstance(error, BadData):
                self.refuse(str(error))
            raise
        return state

    def _all_moved(self, result: Any) -> None:
        names = ("observations", "rewards", "terminations", "truncations", "infos")
        obs, rewards, terminations, truncations, infos = _dicts(result, "step", names)
        present = dict.fromkeys(map(self._find, self.built.env.agents))
        for each in self.agents:
            key = each.key
            terminated, truncated = terminations.get(key, False), truncations.get(key, False)
            if each.pending:
                if key not in rewards:
                    raise BadData(f"agent {key!r} acted, and is missing from the rewards")
                self._hear(each, obs.get(key), rewards[key], terminated, truncated, infos.get(key))
                if each not in present and not each.finished:
                    raise BadData(f"agent {key!r} left the game, and was neither terminated nor truncated")
            elif each in present and not (terminated or truncated) and self.steps != self._limit:
                self._hear(each, obs.get(key), rewards.get(key, 0.0), False, False, infos.get(key))

    def _next_turn(self) -> Iterator[Any]:
        """Pass for each finished agent whose turn comes up, until one can move."""
        env = self.built.env
        if self.steps == self._limit:
            for each in map(self._find, env.agents):
                if each.pending:
                    key = each.key
                    flags = env.terminations[key], env.truncations[key]
                    self._hear(each, env.observe(key), env._cumulative_rewards[key], *flags, env.infos[key])
            return
        passed = set()
        while env.agents and not self.acting:
            each = self._find(env.agent_selection)
            if each in passed:
                raise BadData(f"agent {each.key!r} has finished and passed with None, and it is its turn again")
            self._hear(each, *env.last())
            if each.finished:
                passed.add(each)
                yield env.step(None)

    def _hear(self, each: AgentState, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        """Take what the env says to one agent. Unless that ends its episode, it moves next."""
        try:
            if type(reward) is not float:
                reward = as_number(reward, "reward")
            if not -LARGEST <= reward <= LARGEST:
                raise BadData(f"reward is {str(reward).replace('nan', 'NaN')}")
            terminated = as_flag(terminated, "terminated")
            truncated = (as_flag(truncated, "truncated") or self.steps == self._limit) and not terminated
            info = as_info(info)
            if terminated:
                each.observations.write_terminal(obs, each.rows, 0)
            else:
                self._write_observation(each, obs, info, final=truncated)
        except BadData as error:
            raise BadData(f"{error}, for agent {each.key!r}") from None
        if each.finished:
            each.total_reward, each.length = 0.0, 0
            each.infos.start_episode()
        each.total_reward += reward
        self.returns[each.number] = self.returns.get(each.number, 0.0) + reward
        each.observation, each.info, each.finished = obs, info, terminated or truncated
        if each.pending:
            each.pending = False
            each.length += 1
            each.infos.add(info)
            self.transitions.append(Transition(each.number, reward, terminated, truncated))
        if not each.finished:
            self.acting.append(each.number)

    def _write_observation(self, each: AgentState, obs: Any, info: Mapping[str, Any], *, final: bool) -> None:
        observations, rows, spaces = each.observations, each.rows, each.agent.spaces
        if obs is None:
            raise BadData("observation is missing")
        observations.write(obs, rows, 0)
        if problem := observations.first_non_finite(rows):
            raise BadData(problem[1])
        if spaces.mask:
            mask = (info if spaces.mask == "info" else obs).get("action_mask")
            if mask is None:
                rows[-1][0] = True
            else:
                observations.write_mask(mask, rows, 0, final=final)
        elif spaces.choices and "action_mask" in info:
            raise BadData("info has an action_mask, but reset() gave none. Return it from reset() as well")

    def _find(self, key: Any) -> AgentState:
        if (found := self._by_key.get(key)) is None:
            raise BadData(f"agent {key!r} is not among possible_agents")
        return found

    def _describe(self, built: Built, first_reset: Any) -> Description:
        env, turn_based = built.env, is_turn_based(built.env)
        keys = list(getattr(env, "possible_agents", ()))
        if not keys or len(set(map(str, keys))) < len(keys):
            raise ConfigError("The env needs `possible_agents`: a list that names once each agent that can take part.")
        try:
            infos = env.infos if turn_based else _dicts(first_reset, "reset", ("observations", "infos"))[1]
        except BadData as error:
            self.refuse(str(error))
        # An agent that joins later has no info yet, so one agent's mask stands for all.
        masked = {"action_mask": None}
        info = masked if any("action_mask" in as_info(each) for each in infos.values()) else {}
        own = {}
        for key in keys:
            space = env.observation_space(key)
            obs = masked if isinstance(space, gymnasium.spaces.Dict) and "action_mask" in space.spaces else {}
            alone = SimpleNamespace(observation_space=space, action_space=env.action_space(key))
            try:
                own[str(key)] = describe_env(alone, obs, {} if obs else info, built.edition)
            except ConfigError as error:
                raise ConfigError(f"Agent {key!r}: {error}") from None
        return join(own, built.edition, turn_based=turn_based, state=_state_space(env))


def _state_space(env: Any) -> Description | None:
    """`state()` is optional, and envs that lack it fail in many ways."""
    with contextlib.suppress(Exception):
        if isinstance(state := env.state(), np.ndarray) and state.size and state.dtype.kind in "biuf":
            space = getattr(env, "state_space", None)
            if not isinstance(space, gymnasium.spaces.Box) or (space.shape, space.dtype) != (state.shape, state.dtype):
                space = gymnasium.spaces.Box(-np.inf, np.inf, state.shape)
            return describe(space, "state")
    return None


def _dicts(result: Any, method: str, names: tuple[str, ...]) -> Any:
    if isinstance(result, tuple | list) and len(result) == len(names) and all(isinstance(x, Mapping) for x in result):
        return result
    raise BadData(f"{method}() returned {reprlib.repr(result)}, expected dicts by agent of {', '.join(names)}")
