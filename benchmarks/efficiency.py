"""The score that default settings reach in a given number of env steps.

python -m benchmarks.efficiency pendulum lunarlander --efforts low medium
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import asyncrl
from asyncrl.config.sources import from_words

EPISODES = 20
WRAPPERS = Path(__file__).parents[1] / "examples/wrappers.py"
MUJOCO = ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid")


def remembering(*visible: int) -> list[str]:
    """The settings that hide the rest of the observation, and add a memory."""
    return [f"env.wrappers=[{{id: '{WRAPPERS}:keep', kwargs: {{indices: {list(visible)}}}}}]", "model.memory=gru"]


#: The env, the algorithm, the steps and any further settings.
ROWS = {
    "pendulum": ("Pendulum-v1", "sac", 5000),
    "lunarlander": ("LunarLander-v3", "dqn", 50_000),
    "pendulum-memory": ("Pendulum-v1", "sac", 8000, *remembering(0, 1)),
    "cartpole-memory": ("CartPole-v1", "dqn", 150_000, *remembering(0, 2)),
    **{name.lower(): (f"{name}-v5", "sac", 100_000) for name in MUJOCO},
    **{f"ppo-{name.lower()}": (f"{name}-v5", "ppo", 100_000) for name in MUJOCO[:3]},
    "ppo-lunarlander": ("LunarLander-v3", "ppo", 100_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--efforts", nargs="+", default=["medium"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--steps", type=int, help="in place of each row's own")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further settings")
    given = parser.parse_args()
    for row, effort, seed in itertools.product(given.rows, given.efforts, given.seeds):
        target, name, steps, *own = ROWS[row]
        words = [f"algo.name={name}", f"algo.effort={effort}", f"total_steps={given.steps or steps}", *own, *given.set]
        with tempfile.TemporaryDirectory() as folder:
            status = asyncrl.train(target, dir=folder, seed=seed, progress=False, **from_words(words))
            score = asyncrl.evaluate(folder, episodes=EPISODES)["return_mean"]
        spent = f"{status['steps']:,} steps and {status['elapsed_s']:.0f} s"
        print(f"{row}, {effort}, seed {seed}: {score:.0f} after {spent}", flush=True)


if __name__ == "__main__":
    main()
