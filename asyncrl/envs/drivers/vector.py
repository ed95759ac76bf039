"""The rollout loop for an env's own vector form."""

from __future__ import annotations

import reprlib
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.collection.inference.client import Acting
from asyncrl.collection.worker.messages import Assignment, Collected
from asyncrl.envs.actions import ActionDecoder
from asyncrl.envs.checked import info_values
from asyncrl.envs.drivers.base import Collector
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.observations import LARGEST, Observations
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.vector import Vector, row_of
from asyncrl.errors import BadData, Phase
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array, allocate, copy_column


class Vectored(Collector):
    """Most vector envs spend the step after an episode's end on the reset. That step is no transition and is not
    stored, so each env fills a private column at its own pace, and a slot takes whichever columns are finished.
    """

    def __init__(self, host: LocalEnvs, job: Assignment, vector: Vector, first_reset: Any, actor: Acting) -> None:
        self._heartbeat, self._vector, self._actor, self._envs = host.heartbeat, vector, actor, job.envs
        self._spaces, self._info_keys = Spaces(job.spaces), host.maker.recipe.info_keys
        self._observations, self._decode = Observations(self._spaces), ActionDecoder(self._spaces)
        self._stage = stage = allocate(job.arena.shapes, job.arena.steps, vector.count)
        stage.envs[:], stage.incarnations[:] = job.envs, host.incarnation
        self._obs, self._final = self._spaces.new_rows(vector.count), self._spaces.new_rows(1)
        self._state, self._returns = np.zeros_like(stage.state), np.zeros(vector.count)
        self._t, self._lengths = np.zeros((2, vector.count), np.int64)
        self._resetting = np.zeros(vector.count, bool)
        self._heartbeat.enter(Phase.RESET)
        self._accept(*first_reset)

    def fill(self, slot: Rollout[Array]) -> Collected:
        stage, filled = self._stage, 0
        while True:
            for column in np.flatnonzero((self._t == len(stage.rewards)) & ~self._resetting).tolist():
                if filled == self._vector.count:
                    return Collected()
                for leaf, rows in zip(stage.obs, self._obs, strict=True):
                    leaf[-1, column] = rows[column]
                copy_column(stage, column, slot, filled)
                stage.terminated[:, column] = stage.truncated[:, column] = False
                stage.state[column], self._t[column], filled = self._state[column], 0, filled + 1
            if filled == self._vector.count:
                return Collected()
            self._step()

    def _step(self) -> None:
        stage, vector, live = self._stage, self._vector, np.flatnonzero(~self._resetting)
        self._heartbeat.proceed(Phase.POLICY)
        raw, behaviour, state, version = self._actor.act(self._obs, self._state, stage.envs)
        at = self._t[live], live
        stage.actions[at], stage.behaviour[at], stage.versions[at] = raw[live], behaviour[live], version
        for leaf, rows in zip(stage.obs, self._obs, strict=True):
            leaf[at] = rows[live]
        actions = vector.batched(self._decode(raw))
        self._heartbeat.enter(Phase.STEP)
        obs, rewards, terminated, truncated, info = vector.env.step(actions)
        rewards = self._column(rewards, "rewards", np.float64)
        terminated = self._column(terminated, "terminated", bool)
        ended = (terminated | self._column(truncated, "truncated", bool)) & ~self._resetting
        if not (usable := np.abs(rewards) <= LARGEST).all():
            self._refuse(i := int(usable.argmin()), f"reward is {str(rewards[i]).replace('nan', 'NaN')}")
        stage.rewards[at] = rewards[live]
        self._returns[live] += rewards[live]
        self._lengths[live] += 1
        if state.size:
            state[:, -1] = rewards
            state[ended | self._resetting] = 0
        for i in np.flatnonzero(ended).tolist():
            self._end_episode(i, terminated[i], *vector.ending(obs, info, i))
        self._t[live] += 1
        self._state = state
        if vector.mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif vector.mode is AutoresetMode.DISABLED and ended.any():
            self._heartbeat.enter(Phase.RESET)
            obs, fresh = vector.env.reset(options={"reset_mask": ended})
            if self._spaces.mask == "info":
                info = {"action_mask": np.where(ended[:, None], fresh["action_mask"], info["action_mask"])}
        self._accept(obs, info)

    def _end_episode(self, i: int, terminated: bool, obs: Any, info: Any) -> None:
        stage, at = self._stage, (self._t[i], i)
        stage.episode_returns[at], stage.episode_lengths[at] = self._returns[i], self._lengths[i]
        stage.episode_infos[at] = info_values(info, self._info_keys)
        stage.terminated[at], stage.truncated[at] = terminated, not terminated
        if not terminated:
            self._observations.write(obs, self._final, 0)
            if self._spaces.mask:
                mask = (info if self._spaces.mask == "info" else obs).get("action_mask")
                self._observations.write_mask(
                    self._final[-1][0] | True if mask is None else mask, self._final, 0, final=True
                )
            if problem := self._observations.first_non_finite(self._final):
                self._refuse(i, problem[1])
            for leaf, rows in zip(stage.final_obs, self._final, strict=True):
                leaf[at] = rows[0]
        self._returns[i] = self._lengths[i] = 0

    def _accept(self, obs: Any, info: Any) -> None:
        self._observations.write_all(obs, self._obs)
        if source := self._spaces.mask:
            if (masks := (info if source == "info" else obs).get("action_mask")) is None:
                if not self._resetting.all():
                    raise BadData(f"{source}['action_mask'] is missing")
                return
            for i, final in enumerate(self._resetting):
                self._observations.write_mask(row_of(masks, i), self._obs, i, final=final)
        if problem := self._observations.first_non_finite(self._obs):
            self._refuse(*problem)

    def _column(self, values: Any, name: str, dtype: type) -> Array:
        array = np.asarray(values)
        if array.shape != (self._vector.count,) or array.dtype.kind not in "biuf":
            raise BadData(f"{name} is {reprlib.repr(values)}, expected {self._vector.count} numbers")
        cast: Array = array.astype(dtype, copy=False)
        if dtype is bool and cast is not array and (cast != array).any():
            raise BadData(f"{name} is {reprlib.repr(values)}, expected True or False")
        return cast

    def _refuse(self, i: int, problem: str) -> NoReturn:
        self._heartbeat.enter(self._heartbeat.read().phase, self._envs[i])
        raise BadData(f"at step {self._lengths[i]} of its episode, {problem}")
