"""The one status structure behind `Run.status()`, `GET /status`, `asyncrl status` and `summary.json`."""

from __future__ import annotations

import os
import time
from typing import Any

from asyncrl.errors import Fault
from asyncrl.run.training import Training

ENDED = ("finished", "stopped", "failed")
STATES = ("starting", "running", "paused", "stopping", *ENDED)


def snapshot(
    training: Training, state: str, reason: str | None, error: Fault | None, now: float | None
) -> dict[str, Any]:
    """`now` is when the run ended, if it has."""
    now = now or time.monotonic()
    config, learner, clock = training.context.config, training.learner, training.clock
    progress, inference, best = learner.progress, training.pool.inference, training.best
    rate = clock.mean_rate() if state in (*ENDED, "stopping") else clock.recent_rate(now)
    workers = [{**worker, "state": "stopped"} if state in ENDED else worker for worker in training.pool.status()]
    collected = sum(worker["steps"] for worker in workers) or 1
    eta_s = None
    if state == "running" and rate:
        eta_s = max(0, config.total_steps - progress.steps) / rate
        eta_s = round(min(eta_s, max(0, (config.max_time_s or float("inf")) - (now - clock.started))), 1)
    return {
        "state": state,
        "reason": reason,
        "waiting_for": training.waiting_for() if state in ("starting", "running") else None,
        "dir": str(training.directory.path),
        "pid": os.getpid(),
        "steps": progress.steps,
        "total_steps": config.total_steps,
        "updates": progress.updates,
        "episodes": progress.episodes,
        "elapsed_s": round(clock.elapsed_s(now), 3),
        "steps_per_s": round(rate, 1),
        "eta_s": eta_s,
        "return_mean": progress.return_mean,
        "length_mean": progress.length_mean,
        "metrics": dict(learner.metrics),
        "bottleneck": training.time_split.verdict(config),
        "evaluation": best and best.last,
        "checkpoint": learner.saved and {"path": str(learner.saved[0]), "steps": learner.saved[1]},
        "restarts": training.context.events.restarts,
        "faults": training.context.events.faults(),
        "error": error and error.to_json(),
        "workers": [{**worker, "share": round(worker["steps"] / collected, 4)} for worker in workers],
        "learner": learner.status(),
        "inference": inference and inference.status(),
        "evaluator": best and best.evaluator.status(),
    }
