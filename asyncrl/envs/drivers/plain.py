"""The rollout loop for plain envs: one call to the policy, then one step of each."""

from __future__ import annotations

import numpy as np

from asyncrl.collection.inference.client import Acting
from asyncrl.collection.worker.messages import Collected
from asyncrl.envs.actions import ActionDecoder
from asyncrl.envs.checked import CheckedEnv, info_values
from asyncrl.envs.drivers.base import Collector
from asyncrl.errors import Phase
from asyncrl.process.heartbeat import ENV, Heartbeat
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array


class Lockstep(Collector):
    def __init__(
        self, heartbeat: Heartbeat, envs: list[CheckedEnv], obs: list[Array], actor: Acting, state_size: int
    ) -> None:
        self._heartbeat, self._envs, self._obs, self._actor = heartbeat, envs, obs, actor
        self._state = np.zeros((len(envs), state_size), np.float32)
        self._decode = ActionDecoder(envs[0].spaces)

    def fill(self, slot: Rollout[Array]) -> Collected:
        heartbeat, cells, envs, state = self._heartbeat, self._heartbeat.cells, self._envs, self._state
        indices = np.array([env.index for env in envs])
        begin(slot, slice(None), state, indices, [env.incarnation for env in envs])
        rows = [leaf[0] for leaf in slot.obs]
        for row, carried in zip(rows, self._obs, strict=True):
            row[:] = carried
        for t in range(len(slot.rewards)):
            heartbeat.proceed(Phase.POLICY)
            raw, slot.behaviour[t], state, slot.versions[t] = self._actor.act(rows, state, indices)
            slot.actions[t] = raw
            actions, rows, rewards, ended = self._decode(raw), [leaf[t + 1] for leaf in slot.obs], [], []
            heartbeat.enter(Phase.STEP)
            for i, env in enumerate(envs):
                cells[ENV] = env.index  # which also restarts the deadline
                reward, terminated, truncated = env.accept_step(env.env.step(actions[i]), rows, i)
                rewards.append(reward)
                if terminated or truncated:
                    end_episode(slot, t, i, env, terminated, rows)
                    ended.append(i)
                    heartbeat.enter(Phase.RESET, env.index)
                    env.accept_reset(env.env.reset(seed=None), rows, i)
                    heartbeat.enter(Phase.STEP)
            if problem := envs[0].observations.first_non_finite(rows):
                env = envs[problem[0]]
                heartbeat.enter(Phase.STEP if env.steps else Phase.RESET, env.index)
                env.refuse(problem[1])
            slot.rewards[t] = rewards
            if state.size:
                state[:, -1] = rewards
                state[ended] = 0
        for row, carried in zip(rows, self._obs, strict=True):
            carried[:] = row
        self._state = state
        return Collected()


def begin(
    slot: Rollout[Array], columns: slice | int, state: Array, envs: Array | int, incarnations: list[int] | int
) -> None:
    slot.state[columns], slot.envs[columns], slot.incarnations[columns] = state, envs, incarnations
    slot.terminated[:, columns] = slot.truncated[:, columns] = False


def end_episode(slot: Rollout[Array], t: int, i: int, env: CheckedEnv, terminated: bool, rows: list[Array]) -> None:
    """Record that step `t` of column `i` ended an episode, before a reset overwrites its observation in `rows`."""
    env.check_values(rows, i)
    slot.episode_returns[t, i], slot.episode_lengths[t, i] = env.total_reward, env.steps
    if env.info_keys:
        slot.episode_infos[t, i] = info_values(env.info, env.info_keys)
    if terminated:
        slot.terminated[t, i] = True
    else:
        slot.truncated[t, i] = True
        for final, row in zip(slot.final_obs, rows, strict=True):
            final[t, i] = row[i]
