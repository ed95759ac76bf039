"""The `auto` choices that follow the machine: how many workers, and where the policy runs. Decisions only."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

from asyncrl.config import Config
from asyncrl.config.schema import MOST_WORKERS
from asyncrl.config.sources import names_run
from asyncrl.envs.health import WorkerLife
from asyncrl.envs.messages import StepTiming
from asyncrl.units import duration, plural

DEFAULT_ENVS = 16
_REPEATABLE_WORKERS = 2
_WAITING_STEP_S = 0.0005
_MOST_WAITERS_PER_CORE = 32
#: A round of env steps this short would be outweighed by the call to the policy before it.
_WORTHWHILE_ROUND_S = 0.0002
_RECURRING_CRASHES, _MOST_PARTS, _MOST_POLICIES_PER_CORE = 3, 4, 4
_LONG_LIFE_STEPS, _SHORT_LIFE_S = 2000, 30.0


@dataclass(frozen=True)
class Placement:
    workers: int
    central: bool
    reason: str
    per_core: int = 1
    #: Whether the number of workers and the place of the policy were left to `auto`, and so may change.
    may_split: bool = False
    may_centralise: bool = False


def with_env_count(config: Config) -> Config:
    """`env.count` shapes the batch, so unlike the rest it never follows the machine."""
    workers = config.workers.count
    return config.filled({"env.count": DEFAULT_ENVS if config.is_auto("workers.count") else max(DEFAULT_ENVS, workers)})


def needs_timing(config: Config) -> bool:
    return not config.deterministic and (config.is_auto("workers.count") or config.is_auto("workers.inference"))


def place(
    config: Config, timing: StepTiming | None, cores: int, *, coroutine: bool, gpu: bool = False, nodes: int = 1
) -> Placement:
    """On a cluster, `cores` are those of all its `nodes`."""
    envs = config.env.count
    waits = False
    if coroutine:
        room = _REPEATABLE_WORKERS if config.deterministic else cores
        workers, reason = max(1, min(room, envs // 256)), "the env is a coroutine, so each worker runs many"
    elif timing is None:
        workers = _REPEATABLE_WORKERS
        reason = "deterministic runs do not follow the machine" if config.deterministic else "as configured"
    elif timing.wall_s >= _WAITING_STEP_S and timing.cpu_s < timing.wall_s / 2 and not config.env.vector:
        workers, waits = cores * _MOST_WAITERS_PER_CORE, True
        reason = f"a step takes {duration(timing.wall_s)}, mostly waiting, so envs advance independently"
    else:
        workers = max(1, min(cores, math.ceil(envs * timing.wall_s / _WORTHWHILE_ROUND_S)))
        reason = f"a step takes {duration(timing.wall_s)} of CPU, on {cores} cores"
    workers, per_core = workers if config.deterministic else max(workers, nodes), _MOST_WAITERS_PER_CORE if waits else 1
    if any(map(names_run, config.agents.fixed.values())):  # each worker loads torch for that run's policy
        workers = min(workers, most_workers(cores, central=False))
    workers = min(workers, envs, MOST_WORKERS) if config.is_auto("workers.count") else config.workers.count
    may_split = config.is_auto("workers.count")
    if not config.is_auto("workers.inference"):
        return Placement(workers, config.workers.inference == "central", reason, per_core, may_split)
    # A copy of torch in each of many workers would cost far more memory and start-up time than it saves.
    central = not config.deterministic and (gpu or (waits and workers > cores) or workers > 2 * cores)
    if central and gpu:
        reason += "; the model is large and there is a GPU"
    return Placement(workers, central, reason, per_core, may_split, may_centralise=True)


def regroup(
    placement: Placement, life: WorkerLife, crashes: int, envs: int, cores: int, *, central: bool
) -> tuple[int, bool]:
    """Among how many workers to share a crashed one's envs, and whether they use the inference server.

    A crash cuts the episode of every env in its process, and a replacement with a policy of its own must load torch.
    `crashes` and `envs` are those of the whole machine. A culprit gets a worker to itself, between its neighbours'.
    """
    if life.culprit is not None and life.envs > 1 and placement.may_split:
        return 3, central or placement.may_centralise
    if crashes < _RECURRING_CRASHES or not life.steps:
        return 1, central
    # A crash should cut at most a tenth as many episodes as finished, unless they are very long anyway.
    wanted = math.ceil(10 * life.envs / max(life.episodes, 1)) if life.steps < _LONG_LIFE_STEPS * life.envs else 1
    wanted = min(wanted, _MOST_PARTS, life.envs) if placement.may_split else 1
    central = central or (placement.may_centralise and (wanted > 1 or life.seconds < _SHORT_LIFE_S))
    return max(1, min(wanted, life.envs // math.ceil(envs / most_workers(cores, central=central)))), central


def most_workers(cores: int, *, central: bool) -> int:
    return cores * (_MOST_WAITERS_PER_CORE if central else _MOST_POLICIES_PER_CORE)


def split(name: str, envs: range, parts: int, culprit: int | None) -> tuple[list[range], str]:
    """The shares of a crashed worker's envs, as `regroup` has decided, and a sentence that says so."""
    if culprit is not None:
        return set_apart(envs, culprit), f"Env {culprit} keeps taking its worker down, so it gets one to itself."
    message = f"{name.capitalize()} keeps crashing, so its {len(envs)} envs are shared among {plural(parts, 'worker')}."
    return share_envs(len(envs), parts, envs.start), message


def set_apart(envs: range, culprit: int) -> list[range]:
    """Adjacent runs of env indices, of which one holds only `culprit`."""
    return [share for ends in pairwise((envs.start, culprit, culprit + 1, envs.stop)) if (share := range(*ends))]


def share_envs(envs: int, workers: int, first: int = 0) -> list[range]:
    """Adjacent runs of env indices, as even as they can be."""
    widths = (envs // workers + (worker < envs % workers) for worker in range(workers))
    return [range(*ends) for ends in pairwise(accumulate(widths, initial=first))]
