"""What the user's thread, the supervisor and the workers say to each other."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gymnasium.vector import AutoresetMode

from asyncrl.rollout.data import ArraySpec
from asyncrl.vector.infos import Info, Packed

#: An env's argument is its action for a step, a seed and options for a reset, and a pickled `Call` for a call.
Kind = Literal["build", "reset", "step", "call"]


class Traits(NamedTuple):
    """What the first env says of itself. `layers` names the classes of it and of its wrappers, with their bases."""

    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None
    layers: frozenset[str]


@dataclass(frozen=True)
class Probe:
    """`traits` stay pickled in the supervisor, as they may refer to the user's code."""

    traits: bytes
    arrays: list[ArraySpec]
    coroutine: bool
    build_s: float


@dataclass(frozen=True)
class Plan:
    probe: Probe
    mode: AutoresetMode
    #: The envs of each worker.
    groups: list[range]
    cores: int
    #: Whether steps are written to the journal, which is of use only where faults are stored.
    recorded: bool

    @property
    def count(self) -> int:
        return sum(map(len, self.groups))


class Call(NamedTuple):
    """`call` reads an attribute and calls it if it can. An error in a `vital` call is a fault of the env."""

    action: Literal["call", "get", "has", "set"]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    vital: bool = False


class Answer(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    #: Whether the call looks like one that changes the env, and so should be repeated on its replacement.
    changes_env: bool = False


class Revival(NamedTuple):
    """For an env that has to be built again: the calls to repeat, and a seed if it must be reset to answer one."""

    calls: list[bytes]
    seed: int | None


@dataclass(slots=True)
class Reply:
    """The envs whose requests have ended, and by env whatever shared memory cannot hold."""

    done: list[int] = field(default_factory=list)
    failed: list[int] = field(default_factory=list)
    infos: dict[int, Info | Packed] = field(default_factory=dict)
    #: Pickled: the parts of an observation that are no arrays, an episode's last observation and info, an `Answer`.
    objects: dict[int, bytes] = field(default_factory=dict)
    finals: dict[int, bytes] = field(default_factory=dict)
    answers: dict[int, bytes] = field(default_factory=dict)

    def parts(self) -> tuple[Any, ...]:
        """The arguments that make it again. They pickle several times as fast as it does."""
        return self.done, self.failed, self.infos, self.objects, self.finals, self.answers


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
