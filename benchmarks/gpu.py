"""Check every algorithm on a CUDA GPU against the CPU, then time asyncrl and Stable-Baselines3 on that GPU.

python -m benchmarks.gpu                 everything
python -m benchmarks.gpu sac score       or some of: check, sac, pong, pong-wide, score
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import asyncrl
from asyncrl.config.sources import from_words
from benchmarks.live import output_of
from benchmarks.speed import CORES, ours
from benchmarks.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
PONG_GOAL = 20
FAST = ("learner.device=cuda", "learner.compile=true", "learner.precision=bfloat16")


def check() -> None:
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "8", "tests/test_gpu.py"], cwd=ROOT, check=True)


def speed(name: str, rounds: int, seconds: float, words: list[str]) -> None:
    workload = WORKLOADS[name]
    vector = "dummy" if workload.envs == 1 else "subproc"
    turns = [
        (ours(workload, seconds, *words), float(output_of("benchmarks.peer", name, vector, 1, seconds, "cuda")))
        for _ in range(rounds)
    ]
    own, peer = (median(rates) for rates in zip(*turns, strict=True))
    print(f"| `{name}` | {own:,.0f} | {peer:,.0f} | {median(a / b for a, b in turns):.1f} |", flush=True)


def score(seed: int) -> None:
    """Seconds from launch until the last 100 training games have the goal as their mean."""
    with tempfile.TemporaryDirectory() as folder:
        start, settings = time.monotonic(), {"stop_at_return": PONG_GOAL, "max_time_s": 120, **from_words(FAST)}
        status = asyncrl.train(ROOT / "configs/ppo-pong.yaml", dir=folder, seed=seed, progress=False, **settings)
        seconds = time.monotonic() - start
    print(f"Pong: {status['return_mean']:.1f} after {status['steps']:,} steps and {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["check", "sac", "pong", "pong-wide", "score"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=5, help="training time of each run")
    parser.add_argument("--seed", type=int, default=1, help="of the run to a score")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further settings of timed runs")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device.")
    print(f"{torch.cuda.get_device_name()}, {CORES} cores, torch {torch.__version__}")
    print("| workload | asyncrl, steps/s | Stable-Baselines3 | ratio |", flush=True)
    for part in options.parts:
        if part == "check":
            check()
        elif part == "score":
            score(options.seed)
        else:
            speed(part, options.rounds, options.seconds, [*FAST, *options.set])


if __name__ == "__main__":
    main()
