"""From launch to a mean training return, against Stable-Baselines3's PPO with the settings of RL Baselines3 Zoo.

python -m benchmarks.time_to_score lunarlander hopper
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

CONFIGS = Path(__file__).parents[1] / "configs"
TASKS = {"lunarlander": ("LunarLander-v3", 200), "hopper": ("Hopper-v5", 2000)}


def train_peer(task: str, seed: int) -> None:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)  # its fastest, at these minibatch sizes
    name, goal = TASKS[task]
    if task == "lunarlander":
        envs = make_vec_env(name, 16, seed)
        settings = {"n_steps": 1024, "n_epochs": 4, "batch_size": 64, "gae_lambda": 0.98, "ent_coef": 0.01}
    else:
        envs = VecNormalize(make_vec_env(name, 1, seed), gamma=0.999)
        network = {"net_arch": [256, 256], "activation_fn": torch.nn.ReLU, "log_std_init": -2, "ortho_init": False}
        settings = {"n_steps": 512, "n_epochs": 5, "batch_size": 32, "gae_lambda": 0.99, "learning_rate": 9.8e-5}
        settings |= {"ent_coef": 0.0023, "vf_coef": 0.84, "max_grad_norm": 0.7, "policy_kwargs": network}
    model = PPO("MlpPolicy", envs, gamma=0.999, seed=seed, device="cpu", **settings)

    def short_of_goal(local: dict, _: dict) -> bool:
        return not (local["dones"].any() and fmean([e["r"] for e in model.ep_info_buffer] or [0]) >= goal)

    model.learn(10**10, short_of_goal)


def seconds_for(command: list[str], most_s: float | None = None) -> float:
    start = time.monotonic()
    try:
        subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True, timeout=most_s)
    except subprocess.TimeoutExpired:
        return math.inf
    return time.monotonic() - start


def ours(task: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"seed={seed}", f"stop_at_return={TASKS[task][1]}", "--dir", folder]
        seconds = seconds_for(["asyncrl", "run", str(CONFIGS / f"ppo-{task}.yaml"), *settings])
        return seconds if '"reason": "stop_at_return"' in Path(folder, "summary.json").read_text() else math.inf


def compare(task: str, patience: float) -> None:
    mine = [ours(task, seed) for seed in (1, 2, 3)]
    print(f"{task}: asyncrl {', '.join(f'{seconds:.0f}' for seconds in mine)} s", flush=True)
    most_s, theirs = patience * median(mine), []
    for seed in (1, 2, 3):
        if theirs.count(math.inf) < 2:  # else the median is known
            theirs.append(seconds_for(["benchmarks.time_to_score", task, f"--peer={seed}"], min(most_s, 1e6)))
            print(f"  Stable-Baselines3, seed {seed}: {theirs[-1]:.0f} s (ended at {most_s:.0f})", flush=True)
    ratio = median(theirs) / median(mine)
    print(f"{task}: the peer takes {f'over {patience:g}' if ratio == math.inf else f'{ratio:.1f}'} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--patience", type=float, default=math.inf, help="end the peer at this multiple of our time")
    parser.add_argument("--peer", type=int, metavar="SEED", help="only train the peer")
    options = parser.parse_args()
    for task_name in options.tasks:
        compare(task_name, options.patience) if options.peer is None else train_peer(task_name, options.peer)
