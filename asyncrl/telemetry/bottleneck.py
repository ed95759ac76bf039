"""Where the time goes, from samples of what each child is doing, and so what limits the run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from asyncrl.config import Config
from asyncrl.errors import Phase
from asyncrl.telemetry.effort import advice_for_idle_learner
from asyncrl.telemetry.status import Bottleneck, WorkerStatus
from asyncrl.telemetry.stragglers import Stragglers

if TYPE_CHECKING:
    from asyncrl.process.supervised import ChildStatus

_REMEMBERED_SAMPLES = 200
_LEAST_SAMPLES = 10
#: Shares of the workers' busy time, and of the learner's whole time.
_MUCH_REBUILDING, _MOSTLY_IDLE, _SATURATED = 0.25, 0.5, 0.9


class TimeSplit:
    def __init__(self) -> None:
        self._shares = dict.fromkeys(("envs", "inference", "learner", "rebuilding"), 0.0)
        self.stragglers = Stragglers()
        self._samples = 0

    def observe(self, workers: Sequence[ChildStatus], statuses: Sequence[WorkerStatus], learning: bool) -> None:
        """`statuses` are those of `workers`, in the same order."""
        phases = [_phase_of(worker) for worker in workers]
        self.sample(phases, learning)
        rows = zip(workers, phases, statuses, strict=True)
        self.stragglers.sample({w.name: (phase in (Phase.STEP, Phase.RESET), s["steps"]) for w, phase, s in rows})

    def sample(self, workers: Sequence[Phase | None], learning: bool) -> None:
        """None is a worker that waits for a slot."""
        asking = sum(phase in (Phase.POLICY, Phase.WAIT) for phase in workers)
        stepping = sum(phase is not None for phase in workers) - asking
        now = {"envs": stepping / len(workers), "inference": asking / len(workers), "learner": float(learning)}
        now["rebuilding"] = sum(phase in (Phase.BOOT, Phase.BUILD, Phase.CLOSE) for phase in workers) / len(workers)
        self._samples += 1
        for name, share in now.items():
            self._shares[name] += (share - self._shares[name]) / min(self._samples, _REMEMBERED_SAMPLES)

    def verdict(self, config: Config, steps_per_s: float = 0, bounded_actions: bool | None = None) -> Bottleneck | None:
        """Whichever side has the least idle time sets the pace. `bounded_actions` is None with several agents."""
        if self._samples < _LEAST_SAMPLES:
            return None
        envs, inference, learner, rebuilding = self._shares.values()
        slow = self.stragglers.slowest()
        limit: Literal["envs", "inference", "learner"]
        if rebuilding > _MUCH_REBUILDING * (envs + inference) and learner < _SATURATED:
            limit, advice = "envs", f"Workers spend {rebuilding:.0%} of their time being rebuilt. See the faults."
        elif slow and learner < _SATURATED:
            limit, advice = "envs", f"The envs of {slow} are much slower than the others. Look at its stack."
        elif learner > envs + inference:
            work = "algo.replay_ratio" if hasattr(config.algo, "replay_ratio") else "algo.epochs"
            limit, advice = "learner", f"Lower {work}, raise algo.minibatch_size, or use a faster learner.device."
            if getattr(config.algo, "effort", "low") != "low":
                advice += " If env steps are cheap, a new run with algo.effort=low is far quicker."
        elif inference > envs:
            other = "local" if config.workers.inference == "central" else "central"
            limit, advice = "inference", f"Raise env.count for larger batches, or try workers.inference={other}."
        else:
            key = "env.count" if config.workers.count == config.env.count else "workers.count"
            limit, advice = "envs", f"Raise {key}, if there are free cores or the env mostly waits."
            if steps_per_s and bounded_actions is not None and learner < _MOSTLY_IDLE:
                advice += advice_for_idle_learner(config, 1 / steps_per_s, bounded_actions=bounded_actions)
        return {
            "limit": limit,
            "advice": advice,
            "slow_worker": slow,
            "workers_in_envs": round(envs, 3),
            "workers_in_inference": round(inference, 3),
            "workers_idle": round(max(0.0, 1 - envs - inference), 3),
            "learner_busy": round(learner, 3),
        }


def _phase_of(worker: ChildStatus) -> Phase | None:
    if worker.state in ("starting", "restarting"):
        return Phase.BOOT
    return worker.reading.phase if worker.reading and worker.state == "collecting" else None
