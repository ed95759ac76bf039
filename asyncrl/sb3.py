"""Supervised envs for Stable-Baselines3."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from asyncrl.config.sources import merge
from asyncrl.errors import ConfigError
from asyncrl.vector.episodes import EpisodeCounter
from asyncrl.vector.infos import Info, unpacked
from asyncrl.vector.messages import Call, class_name
from asyncrl.vector.opening import Envs, Folder, gather_settings, open_pool
from asyncrl.vector.pool import Pool

_MASKS = "action_masks"
_COUNTERS = (Monitor, RecordEpisodeStatistics, EpisodeCounter)


def make_vec_env(
    env_id: Envs,
    n_envs: int | None = None,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: Folder | None = None,
    wrapper_class: Callable[..., Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: type[VecEnv] | None = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    *,
    dir: Folder | None = None,
    **settings: Any,
) -> SupervisedVecEnv:
    """Like Stable-Baselines3's function of this name, with the envs, `dir` and settings of `asyncrl.make_vec`.

    `vec_env_cls` and `vec_env_kwargs` choose what this replaces, and have no effect.
    """
    if vec_env_cls not in (None, DummyVecEnv, SubprocVecEnv):
        raise ConfigError(f"vec_env_cls is {vec_env_cls!r}, which this function would replace. Leave it out.")
    if unknown := sorted((monitor_kwargs or {}).keys() - {"info_keywords", "override_existing"}):
        raise ConfigError(f"monitor_kwargs takes only info_keywords and override_existing here; got {unknown}.")
    gathered = gather_settings(env_id, n_envs, settings if seed is None else {**settings, "seed": seed})
    workers = gathered.get("workers", {}).get("count")
    defaults = {"env": {"count": workers if isinstance(workers, int) else 1, "kwargs": env_kwargs or {}}}
    gathered = merge(defaults, gathered)
    if wrapper_class is not None:
        # Episodes are counted inside this wrapper, which may clip rewards or end an episode at each lost life.
        outer = [EpisodeCounter, {"id": wrapper_class, "kwargs": wrapper_kwargs or {}}]
        gathered["env"]["wrappers"] = [*gathered["env"].get("wrappers", []), *outer]
    pool = open_pool(gathered, AutoresetMode.SAME_STEP, dir)
    try:
        envs = SupervisedVecEnv(pool, monitor_dir, start_index, **monitor_kwargs or {})
    except BaseException:
        pool.close()
        raise
    if seed is not None:
        envs.seed(seed)
        envs.action_space.seed(seed + start_index)
    return envs


class SupervisedVecEnv(VecEnv):
    """Without faults, it gives the results of a `DummyVecEnv` of envs in `Monitor`.

    A fault is a time-limit truncation, so the learner bootstraps from it. Its episode is in no statistic.
    """

    def __init__(
        self,
        pool: Pool,
        monitor_dir: Folder | None = None,
        start_index: int = 0,
        info_keywords: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        self._pool, traits = pool, pool.traits
        self._started = time.time()
        self._counts_episodes = traits.layers.isdisjoint(map(class_name, _COUNTERS))
        self._info_keywords = tuple(info_keywords)
        self._returns, self._lengths = np.zeros(pool.count), np.zeros(pool.count, int)
        #: For envs with no `action_masks` method: the latest observations, and the info that came with each.
        self._obs: Any = None
        self._infos: list[Info] = [{}] * pool.count
        self._monitor = None
        if monitor_dir is not None:
            Path(monitor_dir).mkdir(parents=True, exist_ok=True)
            file = Path(monitor_dir, f"{start_index}.{Monitor.EXT}")
            appends = file.exists() and not override_existing
            self._monitor = ResultsWriter(str(file), {"t_start": self._started}, self._info_keywords, not appends)
        self._has_masks = all(pool.call(dict.fromkeys(range(pool.count), Call("has", _MASKS, (), {}))))
        super().__init__(pool.count, traits.observation_space, traits.action_space)
        self.metadata = traits.metadata

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(self) -> Any:
        indices = list(range(self.num_envs))
        results = self._pool.reset(indices, self._seeds, [options or None for options in self._options])
        self._reset_seeds()
        self._reset_options()
        self._returns[:] = self._lengths[:] = 0
        self.reset_infos = [unpacked(results.infos[index]) for index in indices]
        self._obs, self._infos = results.obs, list(self.reset_infos)
        return results.obs

    def step_async(self, actions: Any) -> None:
        self._pool.send(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, by_env, finals = self._pool.collect()[1]
        self._returns += rewards
        self._lengths += 1
        infos = [unpacked(by_env.get(index, {})) for index in range(self.num_envs)]
        self._obs, self._infos = obs, list(infos)
        for index, (last, info) in finals.items():
            infos[index].pop("fault", None)
            self.reset_infos[index], infos[index] = infos[index], info
            info["terminal_observation"] = last
            self._end_episode(index, info)
        for info, timed_out in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = timed_out
        return obs, rewards.astype(np.float32), terminated | truncated, infos

    def close(self) -> None:
        self._pool.close()
        if self._monitor:
            self._monitor.close()

    def get_images(self) -> Sequence[Any]:
        return self.env_method("render") if self.render_mode == "rgb_array" else [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        found = all(self._call(Call("has", attr_name, (), {}), None))
        return found or (attr_name == _MASKS and self._given_masks() is not None)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._call(Call("get", attr_name, (), {}), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call(Call("set", attr_name, (value,), {}), indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name == _MASKS and not self._has_masks and (masks := self._given_masks()) is not None:
            return [np.asarray(masks[index], bool) for index in self._get_indices(indices)]
        # The learner cannot go on without the masks, so an env that fails to give them is replaced.
        vital = method_name == _MASKS and self._has_masks
        remember = kwargs.pop("remember", True)
        return self._call(Call("call", method_name, args, kwargs, vital), indices, remember=remember)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        wrapped = wrapper_class is Monitor or class_name(wrapper_class) in self._pool.traits.layers
        return [wrapped for _ in self._get_indices(indices)]

    def _call(self, call: Call, indices: VecEnvIndices, *, remember: bool = True) -> list[Any]:
        chosen = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        calls = dict.fromkeys(chosen, call)
        values = dict(zip(calls, self._pool.call(calls, remember=remember), strict=True))
        return [values[index] for index in chosen]

    def _given_masks(self) -> Any:
        """The masks that came under `action_mask`, in the info or the observation, as a run also takes them."""
        if all("action_mask" in info for info in self._infos):
            return [info["action_mask"] for info in self._infos]
        return self._obs.get("action_mask") if isinstance(self._obs, dict) else None

    def _end_episode(self, index: int, info: Info) -> None:
        if self._counts_episodes and "fault" not in info:
            info["episode"] = {"r": round(float(self._returns[index]), 6), "l": int(self._lengths[index])}
        self._returns[index] = self._lengths[index] = 0
        if "episode" in info:
            info["episode"]["t"] = round(time.time() - self._started, 6)
            info["episode"] |= {key: info[key] for key in self._info_keywords}
            if self._monitor:
                self._monitor.write_row({key: info["episode"][key] for key in (*"rlt", *self._info_keywords)})
