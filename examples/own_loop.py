"""Q-learning in a plain loop, on envs that raise, return NaN, exit, crash and hang.

python examples/own_loop.py
"""

import numpy as np
from flaky import Ledge

import asyncrl

values, chance, faults = np.zeros((6, 3)), np.random.default_rng(0), 0

with asyncrl.make_vec(Ledge, 5, workers={"count": 5, "step_timeout_s": 1}) as envs:
    obs, _ = envs.reset(seed=0)
    resetting = np.zeros(5, bool)
    for _ in range(1000):
        actions = np.where(chance.random(5) < 0.5, chance.integers(3, size=5), values[obs].argmax(1))
        after, rewards, terminated, truncated, info = envs.step(actions)
        # Two kinds of row are no transition: the reset that follows an episode, and a step in which the env failed.
        failed = info.get("_fault", np.zeros(5, bool))
        real = ~resetting & ~failed
        targets = rewards + 0.99 * values[after].max(1) * ~terminated
        values[obs[real], actions[real]] += 0.5 * (targets - values[obs, actions])[real]
        obs, resetting, faults = after, terminated | truncated, faults + failed.sum()

print(f"After {faults} faults, the best actions are {values[:5].argmax(1).tolist()}.")
