"""One env, with everything that it returns checked before it is stored."""

import inspect
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from asyncrl.envs.build import Built
from asyncrl.envs.describe import describe_env
from asyncrl.envs.infos import InfoReader
from asyncrl.envs.interface import OLD_API, check_mask_method
from asyncrl.envs.layers import definition, innermost, mask_reader
from asyncrl.envs.observations import LARGEST, Observations
from asyncrl.envs.shaping import LIFE_LOST, Shaping
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.values import as_flag, as_info, as_number, is_empty, is_several
from asyncrl.errors import BadData, ConfigError
from asyncrl.rollout.data import Array

_SCALARS = (float, int, np.floating, np.integer)
_PAIRS = (tuple, list)
#: For this many steps, a new env is watched for an `action_masks` attribute that its first reset did not set.
_WATCHED_STEPS = 20


class CheckedEnv:
    """The caller makes the env's calls, plain or awaited, and hands over their results."""

    def __init__(self, built: Built, index: int, first_reset: Any, spaces: Spaces | None = None) -> None:
        self.env, self.built = built.env, built
        self.innermost = innermost(built.env)
        self.index, self.indices = index, range(index, index + 1)
        self._limit = built.step_limit
        self.steps = 0
        self.total_reward = 0.0
        self._infos = InfoReader(built.info_keys, built.info_sums)
        self._shaping: Shaping | None = None
        #: The last step was terminated for the agent only. The env is not to be reset, and its episode goes on.
        self.goes_on = False
        self.spaces: Spaces = spaces or describe_env(self.env, *self._unpack_reset(first_reset), built.edition)
        self.observations = Observations(self.spaces)
        self._write, self._mask_source = self.observations.write, self.spaces.mask
        self._mask_method = mask_reader(self.env) if self._mask_source == "method" else None
        if self._mask_method:
            check_mask_method(self.env, self._mask_method)
        self._steps_to_watch = _WATCHED_STEPS if not spaces and self.spaces.choices and not self._mask_source else 0
        #: Whether a step needs `_follow_up`. It is one test, as most envs need none of that.
        self._follows_up = bool(built.info_sums or self._steps_to_watch)

    def use_shaping(self) -> None:
        """Have `accept_step` say what the agent is to see. The caller must then heed `goes_on`."""
        self._shaping = self.built.shaping
        self._follows_up |= self._shaping is not None

    def accept_reset(self, result: Any, rows: list[Array], i: int) -> None:
        self.steps, self.total_reward = 0, 0.0
        self._infos.start_episode()
        obs, info = self._unpack_reset(result)
        try:
            self._write(obs, rows, i)
            if self._mask_source:
                self.observations.write_mask(self._mask(obs, info, False), rows, i)
        except BadData as error:
            self.refuse(str(error))

    def accept_step(self, result: Any, rows: list[Array], i: int) -> tuple[float, bool, bool]:
        """Store the observation in row `i`. Return the reward, terminated, and truncated-but-not-terminated."""
        self.steps += 1
        try:
            obs, reward, terminated, truncated, info = result
        except TypeError, ValueError:
            self.refuse(f"step() returned {_brief(result)}, expected 5 values.{_advice_on_step(result)}")
        try:
            if type(reward) is not float:
                reward = float(reward) if isinstance(reward, _SCALARS) else _as_reward(reward)
            if not -LARGEST <= reward <= LARGEST:
                raise BadData(f"reward is {str(reward).replace('nan', 'NaN')}")
            if terminated is not False or truncated is not False:
                terminated = as_flag(terminated, "terminated")
                truncated = as_flag(truncated, "truncated") and not terminated
            if self.steps == self._limit:
                truncated = not terminated
            if type(info) is not dict:
                info = as_info(info)
            if terminated:
                self._accept_terminal(obs, info, rows, i)
            else:
                self._write(obs, rows, i)
                if self._mask_source:
                    self.observations.write_mask(self._mask(obs, info, truncated), rows, i, final=truncated)
            if info and not self._mask_source and "action_mask" in info and self.spaces.choices:
                raise BadData("info has an action_mask, but reset() gave none. Return it from reset() as well")
        except BadData as error:
            self.refuse(str(error))
        self.total_reward += reward
        self.info = info
        if self._follows_up:
            return self._follow_up(reward, terminated, truncated)
        return reward, terminated, truncated

    def outcome(self) -> tuple[float, int, list[float]]:
        """The return, the length and the logged `info` values of the episode that has just ended."""
        if self.goes_on:
            return 0.0, 0, []  # a length of 0 says that there is no episode to report
        return self.total_reward, self.steps, self._infos.finish_episode(self.info)

    def require(self, expected: Spaces) -> None:
        if self.spaces.description != expected.description and (differences := self.spaces.differences(expected)):
            raise ConfigError(f"Env {self.index} has other spaces than the policy was built for: {differences}.")

    def check_values(self, rows: list[Array], i: int) -> None:
        if problem := self.observations.first_non_finite([row[i : i + 1] for row in rows]):
            self.refuse(problem[1])

    def refuse(self, problem: str) -> NoReturn:
        raise self.bad_data(problem) from None

    def bad_data(self, problem: str) -> BadData:
        moment = f"at step {self.steps} of its episode" if self.steps else "at reset (step 0)"
        methods = ["step" if self.steps else "reset"]
        if problem.startswith(("observation", "reward")):  # what an ObservationWrapper or a RewardWrapper defines
            methods.insert(0, "reward" if problem.startswith("reward") else "observation")
        elif problem.startswith("the action mask"):
            methods = ["action_masks"] if self._mask_method else ["observation", *methods]
        return BadData(f"{moment}, {problem}", definition(self.env, *methods))

    def _follow_up(self, reward: float, terminated: bool, truncated: bool) -> tuple[float, bool, bool]:
        """Look for a late mask, add to the sums of `info`, and shape what the agent sees."""
        if self._steps_to_watch:
            if mask_reader(self.env):
                self.refuse("the env has action_masks, but had none after reset(). Set it in reset() as well")
            self._steps_to_watch -= 1
            self._follows_up = bool(self._steps_to_watch or self.built.info_sums or self._shaping)
        if self.built.info_sums:
            self._infos.add(self.info)
        if (shaping := self._shaping) is None:
            return reward, terminated, truncated
        life_lost = shaping.ends_at_lost_life and bool(self.info.get(LIFE_LOST))
        self.goes_on = life_lost and not (terminated or truncated)
        if shaping.clips_rewards:
            reward = min(1.0, max(-1.0, reward))
        return reward, terminated or life_lost, truncated and not life_lost

    def _accept_terminal(self, obs: Any, info: Any, rows: list[Array], i: int) -> None:
        self.observations.write_terminal(obs, rows, i)
        if self._mask_source:
            try:
                self.observations.write_mask(self._mask(obs, info, True), rows, i, final=True)
            except BadData:
                rows[-1][i] = True

    def _unpack_reset(self, result: Any) -> tuple[Any, Any]:
        is_pair = isinstance(result, _PAIRS) and len(result) == 2
        if is_pair and type(result[1]) is dict:
            return result[0], result[1]
        if not is_pair or not (isinstance(result[1], Mapping) or is_empty(result[1])):
            advice = "" if result is None else f" {OLD_API}"
            self.refuse(f"reset() returned {_brief(result)}, expected (observation, info).{advice}")
        return result[0], as_info(result[1])

    def _mask(self, obs: Any, info: Any, final: bool) -> Any:
        if self._mask_method:
            return self._mask_method()
        try:
            return (info if self._mask_source == "info" else obs)["action_mask"]
        except LookupError, TypeError:
            if final:  # an env has no reason to mask the actions after its last step
                return np.ones(sum(self.spaces.choices), bool)
            raise BadData(f"{self._mask_source}['action_mask'] is missing") from None


def _as_reward(value: Any) -> float:
    try:
        return as_number(value, "reward")
    except BadData as error:
        if is_several(value):
            advice = "Combine the objectives or the agents' rewards in a RewardWrapper, and list it in env.wrappers"
            raise BadData(f"{error}. {advice}") from None
        raise


def _advice_on_step(result: Any) -> str:
    if inspect.isawaitable(result):
        return " Declare it `async def`."
    if isinstance(result, _PAIRS) and len(result) == 4:
        return f" {OLD_API}"
    return " They are observation, reward, terminated, truncated and info."


def _brief(result: Any) -> str:
    return f"{len(result)} values" if isinstance(result, tuple) else reprlib.repr(result)
