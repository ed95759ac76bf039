"""Envs of the old `gym` package, through shimmy."""

import functools
import importlib.util
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from asyncrl import references
from asyncrl.errors import ConfigError


def adapted(env: Any) -> Any:
    """The env with Gymnasium's interface, if its spaces are gym's. Any other env comes back as it is."""
    if "gym" not in sys.modules or not isinstance(getattr(env, "action_space", None), sys.modules["gym"].Space):
        return env
    if not importlib.util.find_spec("shimmy"):
        raise ConfigError(
            f"{type(env).__name__} is an env of the old gym package. To train on it as it is: pip install shimmy"
        )
    return _adapter()(env=env)


def spec_of(env_id: str) -> EnvSpec | None:
    """Gymnasium's spec for an id that is registered with gym."""
    if not importlib.util.find_spec("gym"):
        return None
    registry = importlib.import_module("gym").envs.registry
    if (old := getattr(registry, "env_specs", registry).get(env_id)) is None:
        return None
    # Not through gym.make, whose wrappers fit only the interface of the gym that happens to be installed.
    factory = load_env_creator(old.entry_point) if isinstance(old.entry_point, str) else old.entry_point

    @functools.wraps(factory, assigned=(), updated=())  # for its signature
    def make(**arguments: Any) -> Any:
        return adapted(factory(**arguments))

    kwargs = getattr(old, "kwargs", None) or getattr(old, "_kwargs", {})
    return EnvSpec(env_id, make, max_episode_steps=old.max_episode_steps, kwargs=kwargs)


@functools.cache
def _adapter() -> Any:
    from shimmy.openai_gym_compatibility import GymV21CompatibilityV0

    class OldGymEnv(GymV21CompatibilityV0):  # type: ignore[misc,unused-ignore]
        """Gym's interface changed in several stages, and an env may be at any of them, whichever gym is installed."""

        gym_env: Any

        def reset(self, seed: int | None = None, options: Any = None) -> Any:
            gymnasium.Env.reset(self, seed=seed)
            env = self.gym_env
            inner = getattr(env, "unwrapped", env)
            if "seed" in references.signature(inner.reset).parameters:
                result = env.reset(seed=seed)
            else:
                if seed is not None and callable(getattr(env, "seed", None)):
                    env.seed(seed)
                elif seed is not None and getattr(inner, "_np_random", False) is None:
                    inner.np_random = np.random.default_rng(seed)
                result = env.reset()
            # A pair with a dict in second place could also be an observation from a Tuple space.
            with_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
            return result if with_info and not _is_pair_with_dict(self.observation_space, result) else (result, {})

        def step(self, action: Any) -> Any:
            result = self.gym_env.step(action)
            if not isinstance(result, tuple | list) or len(result) != 4:
                return result
            obs, reward, done, info = result
            if isinstance(info, dict) and info.get("TimeLimit.truncated"):
                return obs, reward, False, done, info
            return obs, reward, done, False, info

        def render(self) -> Any:
            inner = getattr(self.gym_env, "unwrapped", self.gym_env)
            if "mode" in references.signature(inner.render).parameters:
                return inner.render(mode="rgb_array")
            return self.gym_env.render()

        def close(self) -> None:
            getattr(self.gym_env, "close", lambda: None)()

    return OldGymEnv


def _is_pair_with_dict(space: Any, value: tuple[Any, dict[Any, Any]]) -> bool:
    if not isinstance(space, gymnasium.spaces.Tuple) or len(space) != 2:
        return False
    return isinstance(second := space[1], gymnasium.spaces.Dict) and second.keys() <= value[1].keys()
