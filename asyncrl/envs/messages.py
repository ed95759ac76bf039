"""What the supervisor and a process that holds envs say to each other."""

from dataclasses import dataclass
from typing import Literal

from asyncrl.envs.spaces import Description
from asyncrl.errors import Fault, Phase
from asyncrl.process.timing import Deadline

_LONGEST_CLOSE_S = 10.0


@dataclass(frozen=True)
class StepTiming:
    """The median time of one step, and how much of it is computing."""

    wall_s: float
    cpu_s: float


@dataclass(frozen=True)
class EnvProbe:
    """What the first env turned out to be like. It is timed only if a setting depends on that."""

    spaces: Description
    coroutine: bool
    timing: StepTiming | None = None


@dataclass(frozen=True)
class EnvRules:
    """The settings under `workers` that a process applies to its envs."""

    start_timeout_s: float
    reset_timeout_s: float
    step_timeout_s: float
    restart_backoff_s: float

    def deadline(self, phase: Phase) -> Deadline:
        if phase == Phase.CLOSE:
            return Deadline(min(self.step_timeout_s, _LONGEST_CLOSE_S), None)
        setting = {Phase.BUILD: "start_timeout_s", Phase.RESET: "reset_timeout_s"}.get(phase, "step_timeout_s")
        return Deadline(getattr(self, setting), f"workers.{setting}")


@dataclass(frozen=True)
class EnvFailed:
    """An env failed, and its process is dealing with it. `envs` is that env, or all those of its vector.

    `steps` is how many steps it, and those that it replaced, have completed in this process.
    """

    fault: Fault
    envs: range
    steps: int


@dataclass(frozen=True)
class EnvWarning:
    """A warning, such as that a coroutine env is half way to its deadline."""

    fault: Fault


@dataclass(frozen=True)
class EnvCall:
    """`arguments` is the pickle of `(args, kwargs)`, which is opened only where envs live."""

    kind: Literal["call", "set_attr", "get_attr"]
    name: str
    arguments: bytes
    remember: bool
    #: Later calls have higher ones.
    number: int = 0

    @property
    def key(self) -> tuple[str, str]:
        """Of the calls with one key, only the latest is applied to an env that is built again."""
        return self.kind, self.name


@dataclass(frozen=True)
class Unsendable:
    """Stands for the result of a call that worked, if that cannot be pickled."""

    reason: str


#: By env index: the pickled result, or the fault that the call met. An env that is down has None.
Answers = dict[int, bytes | Fault | None]
