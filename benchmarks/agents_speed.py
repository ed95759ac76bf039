"""Time PPO on `simple_spread_v4`: asyncrl with its defaults, and Stable-Baselines3 with SuperSuit, in turn.

    python -m benchmarks.agents_speed [--rounds 3] [--seconds 5]

Both have 16 envs, batches of 1,008 steps, 8 epochs, minibatches of 256 and networks of 64x64. A step is one agent's
action. The peer is timed with its envs in its own process and in one for each core, and the quicker counts.
asyncrl runs uncompiled, as a long run would be busy compiling in its first seconds. `--set learner.compile=true` waits.
"""

import argparse
import time
from statistics import median

import supersuit
import torch
from stable_baselines3 import PPO

from asyncrl import references
from benchmarks.peer import Stopwatch
from benchmarks.speed import CORES, steady_speed
from benchmarks.workloads import steady_rate

SPREAD = "mpe2.simple_spread_v4:parallel_env"


def padded(target):
    """One policy needs all agents' spaces to be alike."""
    return supersuit.pad_action_space_v0(supersuit.pad_observations_v0(references.load(target)()))


def sb3_ppo(target, seed, *, pad=True, processes=0, **settings):
    """Stable-Baselines3's PPO on 16 envs, with one policy for all agents."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)  # SuperSuit's vector env cannot be seeded through Stable-Baselines3
    vector = supersuit.pettingzoo_env_to_vec_env_v1(padded(target) if pad else references.load(target)())
    vector = supersuit.concat_vec_envs_v1(vector, 16, num_cpus=processes, base_class="stable_baselines3")
    return PPO(
        "MlpPolicy", vector, **{"n_steps": 64, "batch_size": 256, "learning_rate": 1e-3, **settings}, device="cpu"
    )


def peer(processes, seconds):
    model, stopwatch = sb3_ppo(SPREAD, 1, pad=False, processes=processes, n_steps=21, n_epochs=8), Stopwatch(seconds)
    model.learn(10**10, stopwatch)
    model.env.close()
    return steady_rate(stopwatch.marks)


def bare(seconds):
    """The steps per second of one env alone, times the cores."""
    env, steps, start = references.load(SPREAD)(), 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        env.reset()
        while env.agents:
            steps += len(env.step(dict.fromkeys(env.agents, steps % 5))[1])
    return CORES * steps / spent


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="training time of each run")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further settings for asyncrl")
    given, ratios = parser.parse_args(), []
    for _ in range(given.rounds):
        ours = steady_speed((SPREAD, "learner.compile=false", *given.set), given.seconds)
        alone, shared = (peer(processes, given.seconds) for processes in (0, CORES))
        ratios.append(ours / max(alone, shared))
        print(f"asyncrl {ours:,.0f}; peer in one process {alone:,.0f}, in {CORES} {shared:,.0f}", flush=True)
    print(f"median ratio {median(ratios):.2f}; the bare envs on {CORES} cores make {bare(1):,.0f} steps/s")


if __name__ == "__main__":
    main()
