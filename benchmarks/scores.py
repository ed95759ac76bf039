"""Train configs from `configs/` on several seeds, evaluate each run, and compare the median with its target.

python -m benchmarks.scores ppo-cartpole ppo-lunarlander
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import asyncrl

CONFIGS = Path(__file__).parents[1] / "configs"
TARGETS = {"ppo-cartpole": 490, "ppo-lunarlander": 250, "ppo-lstm-cartpole": 475}
EPISODES = 50


def score(name: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        status = asyncrl.train(CONFIGS / f"{name}.yaml", dir=folder, seed=seed, progress=False)
        mean = asyncrl.evaluate(folder, episodes=EPISODES)["return_mean"]
    print(f"  seed {seed}: {mean:.1f} after {status['steps']:,} steps and {status['elapsed_s']:.0f} s", flush=True)
    return mean


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help=f"any of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    short = []
    for config in options.configs or TARGETS:
        middle = median(score(config, seed) for seed in options.seeds)
        print(f"{config}: median {middle:.1f}, target {TARGETS[config]}", flush=True)
        short += [config] * (middle < TARGETS[config])
    sys.exit(f"Short of the target: {', '.join(short)}" if short else 0)
