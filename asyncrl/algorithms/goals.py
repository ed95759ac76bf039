"""Making the statistics of rewards and observations cover relabelled steps, which are most of what is learned from."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from asyncrl.algorithms.rewards import RewardScaler
from asyncrl.envs.goals import Goals
from asyncrl.models.tensors import to_tensor
from asyncrl.rollout import Rollout


def observe_relabelled_rewards(scaler: RewardScaler, rollout: Rollout[Tensor], goals: Goals) -> None:
    """They count as a second stream for each env, with each step's largest. The real rewards may all be 0."""
    rows = np.ascontiguousarray(rollout.hindsight.cpu().numpy()).view(goals.row)[..., 0]
    largest = np.abs(rows["rewards"]).argmax(-1)[..., None]
    rewards, ends = (
        to_tensor(np.take_along_axis(rows[name], largest, -1)[..., 0], rollout.rewards.device)
        for name in ("rewards", "ends")
    )
    scaler.guard.clock -= rewards.numel()  # it has counted these steps already
    relabelled = scaler.without_outliers(replace(rollout, rewards=rewards, terminated=rollout.terminated | ends))
    scaler.observe(replace(relabelled, envs=~rollout.envs))


def with_achieved_goals(rollout: Rollout[Tensor], goals: Goals) -> Rollout[Tensor]:
    """Every second row gets its achieved goal as the desired one. The real goal may never vary."""
    obs = list(rollout.obs)
    for achieved, desired in zip(goals.achieved, goals.desired, strict=True):
        obs[desired] = obs[desired].clone()
        obs[desired][::2] = obs[achieved][::2]
    return replace(rollout, obs=obs)
