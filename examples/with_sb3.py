"""Stable-Baselines3 on envs that raise, return NaN, exit, crash and hang. Needs stable-baselines3 and sb3-contrib.

python examples/with_sb3.py [PPO | MaskablePPO]
"""

import sys

import numpy as np
from flaky import Ledge
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO

import asyncrl.sb3

algorithm = MaskablePPO if sys.argv[1:] == ["MaskablePPO"] else PPO

with asyncrl.sb3.make_vec_env(Ledge, 5, seed=0, workers={"count": 5, "step_timeout_s": 1}) as envs:
    model = algorithm("MlpPolicy", envs, n_steps=64, batch_size=160, learning_rate=3e-3, seed=0).learn(4500)

print(f"The mean return is {np.mean([episode['r'] for episode in model.ep_info_buffer]):.2f}.")
