"""The one status structure behind `Run.status()`, `GET /status`, `asyncrl status` and `summary.json`."""

from typing import Any, Literal, TypedDict, get_args

from asyncrl.errors.fault import FaultJson

State = Literal["starting", "running", "paused", "stopping", "finished", "stopped", "failed"]
STATES: tuple[State, ...] = get_args(State)
ENDED = ("finished", "stopped", "failed")


class ProcessStatus(TypedDict):
    pid: int | None
    state: str
    restarts: int
    memory_mb: float | None


class WorkerStatus(ProcessStatus):
    id: int
    node: str | None
    envs: int
    steps: int
    share: float


class LearnerStatus(ProcessStatus):
    device: str | None


class Bottleneck(TypedDict):
    limit: Literal["envs", "inference", "learner"]
    advice: str
    slow_worker: str | None
    workers_in_envs: float
    workers_in_inference: float
    workers_idle: float
    learner_busy: float


class SavedCheckpoint(TypedDict):
    path: str
    steps: int


class OutageStatus(TypedDict):
    since_s: float
    envs_down: int
    cause: str


class CountedFault(FaultJson):
    count: int


class Status(TypedDict):
    state: State
    reason: str | None
    waiting_for: str | None
    dir: str
    pid: int
    steps: int
    total_steps: int
    updates: int
    episodes: int
    episodes_cut: int
    elapsed_s: float
    steps_per_s: float
    eta_s: float | None
    return_mean: float | None
    length_mean: float | None
    metrics: dict[str, float]
    bottleneck: Bottleneck | None
    evaluation: dict[str, Any] | None
    checkpoint: SavedCheckpoint | None
    restarts: int
    outage: OutageStatus | None
    faults: list[CountedFault]
    error: FaultJson | None
    workers: list[WorkerStatus]
    learner: LearnerStatus
    inference: ProcessStatus | None
    evaluator: ProcessStatus | None


class Stack(TypedDict):
    """Where one process is, in `Run.stacks()`."""

    who: str
    pid: int | None
    state: str
    phase: str
    where: str
    stack: str
