"""The pool as a Gymnasium vector env."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from asyncrl.rollout.data import Array
from asyncrl.vector.infos import Info, merge
from asyncrl.vector.messages import Call
from asyncrl.vector.pool import Pool, Results

Step = tuple[Any, Array, Array, Array, Info]


class SupervisedVectorEnv(VectorEnv[Any, Any, Any]):
    """What `asyncrl.make_vec` returns. Without faults, it gives the results of Gymnasium's `SyncVectorEnv`."""

    def __init__(self, pool: Pool) -> None:
        self._pool, traits = pool, pool.traits
        self.num_envs, self.autoreset_mode = pool.count, pool.plan.mode
        self.metadata = {**traits.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = traits.render_mode
        self.single_observation_space, self.single_action_space = traits.observation_space, traits.action_space
        self.observation_space = batch_space(traits.observation_space, self.num_envs)
        self.action_space = batch_space(traits.action_space, self.num_envs)
        self._takes_arrays = isinstance(self.action_space, spaces.Box | spaces.MultiDiscrete)
        self._action_spaces = {self.num_envs: self.action_space}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """One `seed` counts up over the envs. `options["reset_mask"]` chooses the envs to reset."""
        indices = list(range(self.num_envs))
        if seed is None or isinstance(seed, int | float | np.number):
            seed = [None if seed is None else seed + index for index in indices]
        if len(seed) != self.num_envs:
            raise ValueError(f"There are {len(seed)} seeds for {self.num_envs} envs.")
        if options is not None and "reset_mask" in options:
            # As in Gymnasium's own vector envs, the key is taken out of the caller's dict. Its wrappers expect that.
            mask = np.asarray(options.pop("reset_mask"))
            if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
                raise ValueError(f"reset_mask is {mask!r}, expected {self.num_envs} booleans with at least one True.")
            indices = np.flatnonzero(mask).tolist()
        results = self._pool.reset(indices, seed, [options] * self.num_envs)
        return results.obs, merge(self.num_envs, results.infos, {})

    def step(self, actions: Any) -> Step:
        self._pool.send(self._each(actions, self.num_envs))
        return _as_step(self._pool.collect()[1])

    def send(self, actions: Any, env_id: Any = None) -> None:
        """Start a step of the envs in `env_id`, or of all, and return at once."""
        indices = None if env_id is None else np.ravel(env_id).tolist()
        if indices is not None and len(set(indices).intersection(range(self.num_envs))) != len(indices):
            raise ValueError(f"env_id is {indices}, expected different numbers from 0 to {self.num_envs - 1}.")
        if indices != []:
            self._pool.send(self._each(actions, self.num_envs if indices is None else len(indices)), indices)

    def recv(self, at_least: int = 1) -> Step:
        """The results of the steps that have finished, once there are `at_least`. `info["env_id"]` says whose."""
        indices, results = self._pool.collect(max(1, at_least))
        step = _as_step(results)
        step[4].update(env_id=np.array(indices), _env_id=np.ones(len(indices), bool))
        return step

    def call(self, name: str, /, *args: Any, remember: bool = True, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute. See docs/vector.md for what a rebuilt env is told again."""
        calls = dict.fromkeys(range(self.num_envs), Call("call", name, args, kwargs))
        return tuple(self._pool.call(calls, remember=remember))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name, remember=False)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple holds a value for each env. Anything else is set on all."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"There are {len(values)} values for {self.num_envs} envs.")
        self._pool.call({index: Call("set", name, (value,), {}) for index, value in enumerate(values)})

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def close_extras(self, **_: Any) -> None:
        self._pool.close()

    np_random: Any = property(lambda self: self.get_attr("np_random"))
    np_random_seed: Any = property(lambda self: self.get_attr("np_random_seed"))

    def _each(self, actions: Any, count: int) -> Any:
        """A batch of actions as an array or a list, with an entry for each env."""
        # A tensor becomes an array here, or every worker would have to import its library.
        if self._takes_arrays and hasattr(actions, "__array__"):
            return np.asarray(actions)
        if count not in self._action_spaces:
            self._action_spaces[count] = batch_space(self.single_action_space, count)
        return list(iterate(self._action_spaces[count], actions))


def _as_step(results: Results) -> Step:
    obs, rewards, terminated, truncated, infos, finals = results
    return obs, rewards, terminated, truncated, merge(len(rewards), infos, finals) if infos or finals else {}
