"""From launch to a mean training return, against Stable-Baselines3's PPO on our settings and on RL Baselines3 Zoo's.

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

from asyncrl.config.sources import from_text

CONFIGS = Path(__file__).parents[1] / "configs"
TASKS = {"lunarlander": ("LunarLander-v3", 200), "hopper": ("Hopper-v5", 2000)}
SEEDS = (1, 2, 3)
ZOO = "zoo"


def zoo_recipe(task: str) -> tuple[int, bool, dict]:
    """The number of envs, whether to normalise, and the arguments of the peer's PPO."""
    import torch

    if task == "lunarlander":
        settings = {"gamma": 0.999, "n_steps": 1024, "n_epochs": 4, "batch_size": 64, "gae_lambda": 0.98}
        return 16, False, settings | {"ent_coef": 0.01}
    network = {"net_arch": [256, 256], "activation_fn": torch.nn.ReLU, "log_std_init": -2, "ortho_init": False}
    settings = {"gamma": 0.999, "n_steps": 512, "n_epochs": 5, "batch_size": 32, "gae_lambda": 0.99}
    settings |= {"learning_rate": 9.8e-5, "ent_coef": 0.0023, "vf_coef": 0.84, "max_grad_norm": 0.7}
    return 1, True, settings | {"policy_kwargs": network}


def our_recipe(config: dict) -> tuple[int, bool, dict]:
    """The same, from the resolved settings of one of our runs."""
    algo = config["algo"]
    names = {"n_steps": "rollout_steps", "n_epochs": "epochs", "batch_size": "minibatch_size"}
    names |= {"ent_coef": "entropy_weight", "vf_coef": "value_weight"}
    names |= {name: name for name in ("gamma", "gae_lambda", "clip_range", "max_grad_norm")}
    settings = {theirs: algo[name] for theirs, name in names.items()}
    settings["learning_rate"] = lambda left: algo["lr"] * left
    return config["env"]["count"], True, settings | {"policy_kwargs": {"net_arch": config["model"]["hidden"]}}


def train_peer(task: str, seed: int, recipe: str) -> None:
    """Prints whether it reached the goal. On our settings, it may take as many steps as our run."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)  # its fastest, at these minibatch sizes
    name, goal = TASKS[task]
    config = None if recipe == ZOO else from_text(Path(recipe).read_text())
    count, normalized, settings = our_recipe(config) if config else zoo_recipe(task)
    envs = make_vec_env(name, count, seed)
    envs = VecNormalize(envs, gamma=settings["gamma"]) if normalized else envs
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", **settings)

    def short_of_goal(local: dict, _: dict) -> bool:
        return not (local["dones"].any() and fmean([e["r"] for e in model.ep_info_buffer] or [0]) >= goal)

    model.learn(most := config["total_steps"] if config else 10**10, short_of_goal)
    print("reached" if model.num_timesteps < most else "missed")


def seconds_for(command: list[str], most_s: float | None = None) -> tuple[float, str]:
    start = time.monotonic()
    try:
        done = subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True, timeout=most_s)
    except subprocess.TimeoutExpired:
        return math.inf, ""
    return time.monotonic() - start, done.stdout.decode()


def ours(task: str, seed: int, folder: Path) -> float:
    settings = [f"seed={seed}", f"stop_at_return={TASKS[task][1]}", "--dir", str(folder)]
    seconds, _ = seconds_for(["asyncrl", "run", str(CONFIGS / f"ppo-{task}.yaml"), *settings])
    return seconds if '"reason": "stop_at_return"' in (folder / "summary.json").read_text() else math.inf


def theirs(task: str, recipe: str, most_s: float) -> list[float]:
    times: list[float] = []
    for seed in SEEDS:
        if times.count(math.inf) < 2:  # else the median is known
            command = ["benchmarks.time_to_score", task, "--peer", str(seed), recipe]
            seconds, outcome = seconds_for(command, min(most_s, 1e6))
            times.append(seconds if "reached" in outcome else math.inf)
    return times


def compare(task: str, patience: float, recipes: list[str]) -> None:
    def listed(times: list[float]) -> str:
        return ", ".join(f"{seconds:.0f}" for seconds in times)

    with tempfile.TemporaryDirectory() as folder:
        mine = [ours(task, seed, Path(folder, str(seed))) for seed in SEEDS]
        print(f"{task}: asyncrl {listed(mine)} s; the peer is ended at {patience * median(mine):.0f} s", flush=True)
        for name in recipes:
            recipe = ZOO if name == ZOO else str(Path(folder, str(SEEDS[0]), "config.yaml"))
            times = theirs(task, recipe, patience * median(mine))
            ratio = median(times) / median(mine)
            verdict = "it mostly did not get there" if ratio == math.inf else f"{ratio:.1f} times as long"
            print(f"  Stable-Baselines3, {name}: {listed(times)} s, {verdict}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--patience", type=float, default=math.inf, help="end the peer at this multiple of our time")
    parser.add_argument("--recipes", nargs="+", choices=("ours", ZOO), default=["ours", ZOO], help="of the peer")
    parser.add_argument("--peer", nargs=2, metavar=("SEED", "RECIPE"), help="only train the peer: zoo or a config.yaml")
    options = parser.parse_args()
    for task_name in options.tasks:
        if options.peer:
            train_peer(task_name, int(options.peer[0]), options.peer[1])
        else:
            compare(task_name, options.patience, options.recipes)
