"""Train third-party envs from the command line with default settings, and compare each with random play.

pip install '.[bench,test]' popgym gym-anytrading
python -m benchmarks.as_they_are
"""

import argparse
import tempfile
from pathlib import Path

from tests.harness import ROOT, Cli

ENVS = {
    "minigrid": ("minigrid:MiniGrid-Empty-5x5-v0", 50_000, 50),
    "taxi": ("Taxi-v4", 100_000, 200),
    "blackjack": ("Blackjack-v1", 100_000, 5000),
    "frozenlake": ("FrozenLake-v1", 100_000, 500),
    "popgym": ("popgym:popgym-RepeatPreviousEasy-v0 model.memory=lstm", 300_000, 50),
    "highway": ("highway_env:highway-fast-v0", 10_000, 20),
    "breakout": (f"{ROOT}/examples/minatar_breakout.py:make", 100_000, 100),
    "stocks": ("gym_anytrading:stocks-v0", 50_000, 1),
    "pong": ("ALE/Pong-v5", 5000, 1),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", metavar="ENV", help=f"any of {', '.join(ENVS)}; by default all")
    for name in parser.parse_args().envs or ENVS:
        target, steps, episodes = ENVS[name]
        with tempfile.TemporaryDirectory() as folder, Cli(Path(folder)) as cli:
            chance = cli.json("check", *target.split(), "--steps", 20_000)["return_mean"]
            cli("run", *target.split(), f"total_steps={steps}", "seed=1", "--dir", "run")
            trained = cli.json("eval", "run", "--episodes", episodes)["return_mean"]
        print(f"{name}: {trained:.3g} after {steps:,} steps; random play {chance:.3g}", flush=True)
