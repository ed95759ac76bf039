"""The `auto` choices that follow the machine: how many workers, and where the policy runs. Decisions only."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

from asyncrl.config import Config
from asyncrl.config.schema import MOST_WORKERS
from asyncrl.envs.messages import StepTiming
from asyncrl.units import duration

DEFAULT_ENVS = 16
_REPEATABLE_WORKERS = 2
_WAITING_STEP_S = 0.0005
_MOST_WAITERS_PER_CORE = 32
#: A round of env steps this short would be outweighed by the call to the policy before it.
_WORTHWHILE_ROUND_S = 0.0002


@dataclass(frozen=True)
class Placement:
    workers: int
    central: bool
    reason: str
    per_core: int = 1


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
    workers = min(workers, envs, MOST_WORKERS) if config.is_auto("workers.count") else config.workers.count
    if not config.is_auto("workers.inference"):
        return Placement(workers, config.workers.inference == "central", reason, per_core)
    # A copy of torch in each of many workers would cost far more memory and start-up time than it saves.
    central = not config.deterministic and (gpu or (waits and workers > cores) or workers > 2 * cores)
    return Placement(workers, central, reason + "; the model is large and there is a GPU" * (central and gpu), per_core)


def share_envs(envs: int, workers: int) -> list[range]:
    """Adjacent runs of env indices, as even as they can be."""
    widths = (envs // workers + (worker < envs % workers) for worker in range(workers))
    return [range(*ends) for ends in pairwise(accumulate(widths, initial=0))]
