"""An env whose every observation says exactly where it came from, and a PPO that audits each batch against that."""

import os
import random

import gymnasium
import numpy as np

FIELDS = ENV, LIFE, EPISODE, STEP, TOTAL, LAST_ACTION, CUE = range(7)


def episode_length(env, episode):
    return 2 + (env + 3 * episode) % 7


def reward_for(step, action, cue):
    """The right action earns 1. The fraction ties a reward to its step."""
    return (action == cue) + step / 64


class Counting(gymnasium.Env):
    """Episodes end in turn by termination, truncation, and both at once. It reuses its observation buffer."""

    observation_space = gymnasium.spaces.Box(-1, np.inf, (len(FIELDS),), np.float32)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def __init__(self, env_index):
        self.state = np.zeros(len(FIELDS), np.float32)
        self.state[ENV], self.state[LIFE] = env_index, int.from_bytes(os.urandom(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[EPISODE] += 1
        self.state[STEP], self.state[LAST_ACTION], self.state[CUE] = 0, 0, random.randint(-1, 1)
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        state = self.state
        reward = float(reward_for(state[STEP], action, state[CUE]))
        state[STEP] += 1
        state[TOTAL] += 1
        state[LAST_ACTION], state[CUE] = action, random.randint(-1, 1)
        over, kind = state[STEP] == episode_length(state[ENV], state[EPISODE]), state[EPISODE] % 3
        return state, reward, bool(over and kind != 1), bool(over and kind != 0), {}


class Audit:
    """Raises unless each column is a true run of steps that takes up exactly where its stream left off.

    An env's life may end only where an episode does: by itself, or in a truncation that counts as no episode.
    """

    def __init__(self):
        self.streams = {}
        self.steps = self.cuts = 0
        self.unseen = 0  # steps that envs had taken before their first one here

    def __call__(self, batch):
        obs, actions = batch.obs[0], batch.actions[..., 0] - 1
        now, after, ended = obs[:-1], obs[1:], batch.terminated | batch.truncated
        over = now[..., STEP] + 1 == episode_length(now[..., ENV], now[..., EPISODE])
        kind, same_life = now[..., EPISODE] % 3, after[..., LIFE] == now[..., LIFE]
        cut = ~same_life & ~over
        assert (batch.terminated == (over & (kind != 1))).all(), "terminated"
        assert (batch.truncated == (over & (kind == 1)) | cut).all(), "truncated"
        assert (batch.rewards == reward_for(now[..., STEP], actions, now[..., CUE])).all(), "reward"
        assert (obs[..., ENV] == batch.envs).all(), "env"
        assert (after[..., TOTAL] == now[..., TOTAL] + 1)[same_life].all(), "a step lost or repeated"
        assert (after[..., STEP] == np.where(ended, 0, now[..., STEP] + 1)).all(), "step"
        assert (after[..., EPISODE] == now[..., EPISODE] + ended)[same_life].all(), "episode"
        assert (after[..., LAST_ACTION] == actions)[~ended].all(), "action"
        assert (batch.episode_lengths == (now[..., STEP] + 1) * over).all(), "length"
        final, truncated = batch.final_obs[0], batch.truncated
        assert (final[:, :STEP] == now[truncated][:, :STEP]).all(), "whose final observation"
        assert (final[:, STEP] == now[truncated][:, STEP] + 1).all(), "final observation"
        assert (final[:, LAST_ACTION] == actions[truncated]).all(), "final action"
        assert (batch.versions >= 1).all() and (np.diff(batch.versions, axis=0) >= 0).all(), "version"
        for column, stream in enumerate(zip(batch.envs.tolist(), batch.incarnations.tolist(), strict=True)):
            self._follow(stream, batch, column, ended[:, column])
        self.steps += ended.size
        self.cuts += int(cut.sum())
        self.unseen += int(after[..., TOTAL][~same_life].sum())

    def _follow(self, stream, batch, column, ended):
        obs = batch.obs[0][:, column]
        self.unseen += 0 if stream in self.streams else int(obs[0, TOTAL])
        last, total = self.streams.get(stream, (obs[0], 0.0 if obs[0, STEP] == 0 else np.nan))
        assert (obs[0] == last).all(), f"stream {stream} went from {last} to {obs[0]}"
        for t, reward in enumerate(batch.rewards[:, column].tolist()):
            total += reward
            if batch.episode_lengths[t, column]:
                assert np.isnan(total) or batch.episode_returns[t, column] == total, "return"
            if ended[t]:
                total = 0.0
        self.streams[stream] = obs[-1].copy(), total


def vector(num_envs, env_index, mode="NextStep", poisoned=None):
    def make(index):
        def observe(obs):  # a copy, because Gymnasium keeps a final observation by reference across the reset
            return np.append(obs[:CUE], np.float32("nan") if index == poisoned and obs[TOTAL] > 20 else obs[CUE])

        return gymnasium.wrappers.TransformObservation(Counting(index), observe, None)

    makers = [lambda i=i: make(env_index + i) for i in range(num_envs)]
    return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
