"""Filling in a run's status."""

import os
import time

from asyncrl.envs.outages import outage_status
from asyncrl.errors import Fault
from asyncrl.run.training import Training
from asyncrl.telemetry.status import ENDED, State, Status


def snapshot(training: Training, state: State, reason: str | None, error: Fault | None, now: float | None) -> Status:
    """`now` is when the run ended, if it has."""
    now = now or time.monotonic()
    config, learner, clock = training.context.config, training.learner, training.clock
    progress, inference, best = learner.progress, training.pool.inference, training.best
    rate = clock.mean_rate() if state in (*ENDED, "stopping") else clock.recent_rate(now)
    workers, outage = training.pool.status(), training.pool.outage() if state not in ENDED else None
    collected = sum(worker["steps"] for worker in workers) or 1
    for worker in workers:
        worker["share"] = round(worker["steps"] / collected, 4)
        worker["state"] = "stopped" if state in ENDED else worker["state"]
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
        "episodes_cut": training.context.events.episodes_cut,
        "elapsed_s": round(clock.elapsed_s(now), 3),
        "steps_per_s": round(rate, 1),
        "eta_s": eta_s,
        "return_mean": progress.return_mean,
        "length_mean": progress.length_mean,
        "metrics": dict(learner.metrics),
        "bottleneck": training.time_split.verdict(config, rate, training.startup.bounded_actions),
        "evaluation": best.last if best else None,
        "checkpoint": {"path": str(learner.saved[0]), "steps": learner.saved[1]} if learner.saved else None,
        "restarts": training.context.events.restarts,
        "outage": outage_status(training.context, outage) if outage else None,
        "faults": training.context.events.faults(),
        "error": error.to_json() if error else None,
        "workers": workers,
        "learner": learner.status(),
        "inference": inference.status() if inference else None,
        "evaluator": best.evaluators.status() if best else None,
    }
