"""Run asyncrl and Stable-Baselines3 in turn on a workload, and print the ratio of their speeds.

python -m benchmarks.speed cartpole halfcheetah
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import loky

from benchmarks.workloads import WORKLOADS, steady_rate

START_UP_S = 4


def ours(name: str, seconds: float) -> float:
    workload = WORKLOADS[name]
    settings = [f"algo.{key}={getattr(workload, key)}" for key in ("rollout_steps", "epochs", "minibatch_size")]
    settings += [f"env.count={workload.envs}", "seed=1", "total_steps=1e10", f"max_time_s={seconds + START_UP_S}"]
    with tempfile.TemporaryDirectory() as folder:
        _python("asyncrl", "run", workload.env, *settings, "--dir", folder)
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return steady_rate([(row["elapsed_s"], row["steps"]) for row in rows])


def peer(name: str, setting: tuple[str, int], seconds: float) -> float:
    return float(_python("benchmarks.peer", name, *map(str, setting), str(seconds)))


def compare(name: str, rounds: int, seconds: float) -> None:
    settings = [(vector, threads) for vector in ("dummy", "subproc") for threads in sorted({1, loky.cpu_count()})]
    trials = {setting: peer(name, setting, seconds / 3) for setting in settings}
    best = max(trials, key=trials.__getitem__)
    print(f"{name}: peer settings (vector env, threads): " + ", ".join(f"{s} {r:,.0f}" for s, r in trials.items()))
    pairs = []
    for _ in range(rounds):
        pairs.append((ours(name, seconds), peer(name, best, seconds)))
        print(f"  asyncrl {pairs[-1][0]:,.0f} steps/s, Stable-Baselines3 {pairs[-1][1]:,.0f}", flush=True)
    print(f"{name}: median ratio {median(a / b for a, b in pairs):.2f}")


def _python(module: str, *arguments: str) -> str:
    done = subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="training time of each run")
    options = parser.parse_args()
    for workload_name in options.workloads:
        compare(workload_name, options.rounds, options.seconds)
