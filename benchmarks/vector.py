"""Steps per second of `asyncrl.make_vec` and of other vector envs, with random actions and no learner.

    python -m benchmarks.vector [WORKLOAD ...] [--seconds 2] [--puffer PYTHON]

The vector envs take turns, three times, and the median counts. PufferLib needs older versions of NumPy and Gymnasium,
so it runs in the Python that `--puffer` names, and is compared with the sync vector env there.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import time
from functools import partial

import gymnasium

WORKLOADS = {"cartpole": ("CartPole-v1", 32), "walker": ("Walker2d-v5", 12), "cheetah": ("HalfCheetah-v5", 16)}
ROUNDS = 3


def speed(envs, batches, seconds):
    steps, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        for actions in batches:
            envs.step(actions)
        steps += len(batches) * len(batches[0])
    return steps / elapsed


def compare(makers, seconds):
    with contextlib.ExitStack() as stack:
        vectors = {name: stack.enter_context(contextlib.closing(make())) for name, make in makers.items()}
        vectors["sync"].action_space.seed(0)
        batches = [vectors["sync"].action_space.sample() for _ in range(50)]
        for envs in vectors.values():
            envs.reset(seed=0)
            speed(envs, batches, 0.1)
        rounds = [{name: speed(envs, batches, seconds) for name, envs in vectors.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in vectors}


def ours(env_id, count, seconds):
    import asyncrl

    makers = {mode: partial(gymnasium.make_vec, env_id, count, mode) for mode in ("async", "sync")}
    return compare({**makers, "asyncrl": partial(asyncrl.make_vec, env_id, count)}, seconds)


def puffer(env_id, count, seconds):
    """Its workers spin while they wait, so each number of them is timed with no other one alive."""
    import pufferlib.emulation
    import pufferlib.vector

    env_id = env_id.replace("-v5", "-v4")  # the newest that its Gymnasium has

    def wrapped(**_):
        return pufferlib.emulation.GymnasiumPufferEnv(gymnasium.make(env_id))

    def vector(workers):
        backend = pufferlib.vector.Multiprocessing
        return pufferlib.vector.make(wrapped, backend=backend, num_envs=count, num_workers=workers, overwork=True)

    sync = gymnasium.vector.SyncVectorEnv([partial(gymnasium.make, env_id)] * count)
    batches = [sync.action_space.sample() for _ in range(50)]

    def timed(envs):
        with contextlib.closing(envs):
            envs.reset(seed=0)
            speed(envs, batches, 0.1)
            return statistics.median(speed(envs, batches, seconds) for _ in range(ROUNDS))

    cores = os.cpu_count()
    return {"sync": timed(sync), "pufferlib": max(timed(vector(workers)) for workers in {max(1, cores - 1), cores})}


def show(workload, speeds):
    parts = [f"{name} {value:,.0f} ({value / speeds['sync']:.2f}x)" for name, value in speeds.items()]
    print(f"{workload}: {', '.join(parts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--puffer", metavar="PYTHON")
    parser.add_argument("--inside-puffer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for workload in options.workloads:
        if options.inside_puffer:
            print(json.dumps(puffer(*WORKLOADS[workload], options.seconds)))
            continue
        show(workload, ours(*WORKLOADS[workload], options.seconds))
        if options.puffer:
            words = ["-m", "benchmarks.vector", workload, "--seconds", str(options.seconds), "--inside-puffer"]
            show(workload, json.loads(subprocess.check_output([options.puffer, *words]).splitlines()[-1]))


if __name__ == "__main__":
    main()
