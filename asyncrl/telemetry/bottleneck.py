"""Where the time goes, from samples of what each child is doing, and so what limits the run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from asyncrl.config import Config
from asyncrl.errors import Phase
from asyncrl.telemetry.status import Bottleneck

_REMEMBERED_SAMPLES = 200
_LEAST_SAMPLES = 10


class TimeSplit:
    def __init__(self) -> None:
        self._shares = dict.fromkeys(("envs", "inference", "learner"), 0.0)
        self._samples = 0

    def sample(self, workers: Sequence[Phase | None], learning: bool) -> None:
        """None is a worker that waits for a slot."""
        asking = sum(phase in (Phase.POLICY, Phase.WAIT) for phase in workers)
        stepping = sum(phase is not None for phase in workers) - asking
        now = {"envs": stepping / len(workers), "inference": asking / len(workers), "learner": float(learning)}
        self._samples += 1
        for name, share in now.items():
            self._shares[name] += (share - self._shares[name]) / min(self._samples, _REMEMBERED_SAMPLES)

    def verdict(self, config: Config) -> Bottleneck | None:
        """Whichever side has the least idle time sets the pace."""
        if self._samples < _LEAST_SAMPLES:
            return None
        envs, inference, learner = self._shares.values()
        limit: Literal["envs", "inference", "learner"]
        if learner > envs + inference:
            work = "algo.replay_ratio" if hasattr(config.algo, "replay_ratio") else "algo.epochs"
            limit, advice = "learner", f"Lower {work}, raise algo.minibatch_size, or use a faster learner.device."
        elif inference > envs:
            other = "local" if config.workers.inference == "central" else "central"
            limit, advice = "inference", f"Raise env.count for larger batches, or try workers.inference={other}."
        else:
            key = "env.count" if config.workers.count == config.env.count else "workers.count"
            limit, advice = "envs", f"Raise {key}, if there are free cores or the env mostly waits."
        return {
            "limit": limit,
            "advice": advice,
            "workers_in_envs": round(envs, 3),
            "workers_in_inference": round(inference, 3),
            "workers_idle": round(max(0.0, 1 - envs - inference), 3),
            "learner_busy": round(learner, 3),
        }
