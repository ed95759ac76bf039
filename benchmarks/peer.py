"""Time Stable-Baselines3, or SBX, its port to JAX, on one workload, and print its steps per second.

python -m benchmarks.peer WORKLOAD dummy|subproc THREADS SECONDS [DEVICE] [sbx]
"""

import sys
import time
from importlib import import_module

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.workloads import WORKLOADS, steady_rate


class Stopwatch(BaseCallback):
    """Notes the time after each update."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self._rollouts = seconds, 0
        self.marks: list[tuple[float, int]] = []

    def _on_rollout_start(self) -> None:
        # Not before the first updates, in which SBX compiles.
        self._rollouts += self.num_timesteps > getattr(self.model, "learning_starts", 0)
        if self._rollouts > 1:
            self.marks.append((time.monotonic(), self.num_timesteps))

    def _on_step(self) -> bool:
        return len(self.marks) < 3 or self.marks[-1][0] - self.marks[0][0] < self.seconds


def main(name: str, vector: str, threads: str, seconds: str, device: str = "cpu", library: str = "") -> None:
    workload = WORKLOADS[name]
    torch.set_num_threads(int(threads))
    # No Monitor and no VecNormalize: the peer at its fastest, doing less than asyncrl does.
    makers = [workload.make] * workload.envs
    envs = DummyVecEnv(makers) if vector == "dummy" else SubprocVecEnv(makers, start_method="fork")
    library = library or ("sb3_contrib" if workload.peer_class == "RecurrentPPO" else "stable_baselines3")
    kind = getattr(import_module(library), workload.peer_class)
    stopwatch = Stopwatch(float(seconds))
    kind(env=envs, device=device, seed=1, **{"policy": "MlpPolicy", **workload.peer}).learn(10**10, stopwatch)
    envs.close()
    print(steady_rate(stopwatch.marks))


if __name__ == "__main__":
    main(*sys.argv[1:])
