"""Train configs from `configs/` on several seeds, evaluate each run, and compare the median with its target.

python -m benchmarks.scores ppo-cartpole ppo-lunarlander
python -m benchmarks.scores --report docs/curves.png
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import asyncrl

CONFIGS = Path(__file__).parents[1] / "configs"
RESULTS = Path("runs/scores")
EPISODES = 50
TARGETS = {
    "ppo-cartpole": 490,
    "ppo-lunarlander": 250,
    "ppo-hopper": 2400,
    "ppo-walker2d": 3000,
    "ppo-halfcheetah": 4500,
    "ppo-kl-pendulum": -200,
    "ppo-lstm-cartpole": 475,
    "impala-cartpole": 490,
    "impala-lunarlander": 200,
    "impala-minatar-breakout": 12,
    "a2c-cartpole": 490,
    "a2c-acrobot": -90,
    "dqn-lunarlander": 200,
    "dqn-mountaincar": -110,
    "sac-pendulum": -170,
    "sac-lunarlander": 250,
}


def score(name: str, seed: int) -> float:
    """Also stores the result and its learning curve, for `report`."""
    with tempfile.TemporaryDirectory() as folder:
        status = asyncrl.train(CONFIGS / f"{name}.yaml", dir=folder, seed=seed, progress=False)
        mean = asyncrl.evaluate(folder, episodes=EPISODES)["return_mean"]
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    curve = [(row["steps"], row["return_mean"]) for row in rows[:: max(1, len(rows) // 200)]]
    result = {"score": mean, "steps": status["total_steps"], "seconds": status["elapsed_s"], "curve": curve}
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.{seed}.json").write_text(json.dumps(result))
    print(f"  seed {seed}: {mean:.1f} after {status['steps']:,} steps and {status['elapsed_s']:.0f} s", flush=True)
    return mean


def report(picture: Path, seeds: list[int]) -> None:
    """Print the stored results as a table, and draw their curves."""
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(4, 4, figsize=(13, 9), layout="constrained")
    for panel, (name, target) in zip(panels.flat, TARGETS.items(), strict=True):
        paths = [RESULTS / f"{name}.{seed}.json" for seed in seeds]
        results = [json.loads(path.read_text()) for path in paths if path.exists()]
        panel.set_title(name, fontsize=10)
        panel.axhline(target, color="grey", linestyle=":")
        panel.ticklabel_format(axis="x", scilimits=(0, 3))
        for result in results:
            panel.plot(*zip(*result["curve"], strict=True), linewidth=1)
        if results:
            scores, seconds = [r["score"] for r in results], median(r["seconds"] for r in results)
            spread = ", ".join(f"{score:.4g}" for score in scores)
            print(
                f"| `{name}` | {results[0]['steps']:,} | {spread} | {median(scores):.4g} | {target} | {seconds:.0f} s |"
            )
    figure.supxlabel("env steps")
    figure.supylabel("mean return of the last 100 training episodes (dotted: the evaluation's target)")
    figure.savefig(picture, dpi=80)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help=f"any of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--report", type=Path, metavar="PICTURE", help="train nothing; report the stored results")
    options = parser.parse_args()
    if options.report:
        sys.exit(report(options.report, options.seeds))
    short = []
    for config in options.configs or TARGETS:
        middle = median(score(config, seed) for seed in options.seeds)
        print(f"{config}: median {middle:.1f}, target {TARGETS[config]}", flush=True)
        short += [config] * (middle < TARGETS[config])
    sys.exit(f"Short of the target: {', '.join(short)}" if short else 0)
