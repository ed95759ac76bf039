"""A wrapper for `env.wrappers`, used by configs/ppo-lstm-cartpole.yaml."""

import gymnasium
import numpy as np


def keep(env: gymnasium.Env, indices: list[int]) -> gymnasium.Env:
    """Hide all but some elements of the observation."""
    space = gymnasium.spaces.Box(-np.inf, np.inf, (len(indices),), np.float32)
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[indices], space)
