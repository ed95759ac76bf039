"""A status in Prometheus's text format."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from asyncrl.run.run import Run
from asyncrl.telemetry.status import STATES

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_COUNTERS = {
    "steps": "Env steps that reached the learner",
    "updates": "Updates of the policy",
    "episodes": "Finished episodes",
    "episodes_cut": "Episodes that a fault ended",
    "restarts": "Faults recovered from",
}
_GAUGES = {
    "steps_per_second": ("steps_per_s", "Recent speed"),
    "elapsed_seconds": ("elapsed_s", "Time over all invocations"),
    "return_mean": ("return_mean", "Mean return of the last 100 episodes"),
}


class _Snapshot(Collector):
    """In no registry, so that neither the host's metrics nor another run's are touched."""

    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"asyncrl_{name}", meaning, status[name])
        for name, (key, meaning) in _GAUGES.items():
            if status[key] is not None:
                yield GaugeMetricFamily(f"asyncrl_{name}", meaning, status[key])
        yield GaugeMetricFamily("asyncrl_envs_down", "Envs in an outage", (status["outage"] or {}).get("envs_down", 0))
        yield _by("state", "state", "1 for the run's state", {name: name == status["state"] for name in STATES})
        yield _by("metric", "name", "The last update's metrics", status["metrics"])
        workers = status["workers"]
        yield _by("worker_steps", "worker", "Steps collected", {w["id"]: w["steps"] for w in workers})
        memory = {w["id"]: w["memory_mb"] * 2**20 for w in workers if w["memory_mb"]}
        yield _by("worker_memory_bytes", "worker", "Resident memory", memory)


async def render(run: Run) -> bytes:
    """A run that goes back to a checkpoint counts from there, and its counters here wait until it has caught up.

    Prometheus would take a counter that falls for one that has started again, and count its whole value twice.
    """
    status = run.lifetime.snapshot()
    highest = await run.highest_scraped({name: status[name] for name in _COUNTERS})
    return generate_latest(_Snapshot({**status, **highest}))


def _by(name: str, label: str, meaning: str, values: dict[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"asyncrl_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
