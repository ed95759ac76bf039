"""A short factory for an env that has to be registered first. Needs `pip install minatar`.

asyncrl run examples/minatar_breakout.py:make total_steps=200000
"""

import gymnasium
import minatar.gym

minatar.gym.register_envs()


def make() -> gymnasium.Env:
    return gymnasium.make("MinAtar/Breakout-v1")
