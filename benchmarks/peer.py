"""Time Stable-Baselines3 on one workload, and print its steps per second.

python -m benchmarks.peer WORKLOAD dummy|subproc THREADS SECONDS [DEVICE]
"""

import sys
import time

import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.workloads import WORKLOADS, steady_rate


class Stopwatch(BaseCallback):
    """Notes the time after each update."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds
        self.marks: list[tuple[float, int]] = []

    def _on_rollout_start(self) -> None:
        if self.num_timesteps >= getattr(self.model, "learning_starts", 0):
            self.marks.append((time.monotonic(), self.num_timesteps))

    def _on_step(self) -> bool:
        return len(self.marks) < 3 or self.marks[-1][0] - self.marks[0][0] < self.seconds


def main(name: str, vector: str, threads: str, seconds: str, device: str = "cpu") -> None:
    workload = WORKLOADS[name]
    torch.set_num_threads(int(threads))
    # No Monitor and no VecNormalize: the peer at its fastest, doing less than asyncrl does.
    makers = [workload.make] * workload.envs
    envs = DummyVecEnv(makers) if vector == "dummy" else SubprocVecEnv(makers, start_method="fork")
    kind = getattr(stable_baselines3, workload.peer_class, None) or getattr(sb3_contrib, workload.peer_class)
    stopwatch = Stopwatch(float(seconds))
    kind(env=envs, device=device, seed=1, **{"policy": "MlpPolicy", **workload.peer}).learn(10**10, stopwatch)
    envs.close()
    print(steady_rate(stopwatch.marks))


if __name__ == "__main__":
    main(*sys.argv[1:])
