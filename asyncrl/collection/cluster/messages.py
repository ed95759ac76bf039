"""What the supervisor and the agent on each node say to each other. Ray carries it."""

from dataclasses import dataclass, field
from typing import Any

from asyncrl.collection.ledger import Slot
from asyncrl.collection.placement import Placement
from asyncrl.collection.pool import CollectionPlan
from asyncrl.envs.health import Outage
from asyncrl.envs.messages import Answers, EnvCall, EnvProbe
from asyncrl.errors import Fault
from asyncrl.process.supervised import ChildStatus
from asyncrl.recipe import EnvRecipe
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array
from asyncrl.seeds import Seeds
from asyncrl.telemetry.status import Stack, WorkerStatus

#: References into Ray's object store, by the number of a board in the arena and a version on it.
Weights = dict[tuple[int, int], Any]


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    free_cpus: float


@dataclass(frozen=True)
class Code:
    """The user's source files by absolute path, and the folders to import them from. `digest` is asyncrl's own."""

    files: dict[str, bytes]
    folders: list[str]
    digest: str
    working_directory: str


@dataclass(frozen=True)
class NodeAssignment:
    """What one agent is for. `number` never repeats in a run. With no `plan`, it only probes the first env."""

    number: int
    node: Node
    cpus: float
    workers: dict[int, range]
    config: bytes  # it may name the user's code, so it is unpickled only after `code` is in place
    timeout_s: float
    recipe: EnvRecipe
    seeds: Seeds
    code: Code
    plan: tuple[EnvProbe, Placement, CollectionPlan] | None
    remembered: list[EnvCall]


@dataclass
class NodeCommands:
    """To a agent. Each slot lets a worker make one rollout, which is the back-pressure."""

    slots: dict[int, Slot] = field(default_factory=dict)
    replace: list[int] = field(default_factory=list)
    config: bytes | None = None
    wants_stacks: bool = False
    #: The user's call, and the envs that have not answered it.
    call: tuple[EnvCall, set[int]] | None = None
    #: The calls that new envs get, when those have changed.
    remembered: list[EnvCall] | None = None


@dataclass
class NodeReport:
    """From a agent: all that happened since its last report. `rollouts` holds the filled columns, in order."""

    #: The node's state, which is left out if it was sent a moment ago.
    workers: list[tuple[range, WorkerStatus, ChildStatus]] = field(default_factory=list)
    outage: Outage | None = None
    #: By worker: how many columns it asks for, and how many it has filled of the slot that it gives back.
    asking: dict[int, int] = field(default_factory=dict)
    filled: dict[int, int] = field(default_factory=dict)
    rollouts: list[Rollout[Array]] | None = None
    faults: list[tuple[Fault, dict[str, bool]]] = field(default_factory=list)
    messages: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    info_names: set[str] = field(default_factory=set)
    outputs: dict[str, bytes] = field(default_factory=dict)
    stacks: list[Stack] | None = None
    answers: Answers | None = None
    probe: EnvProbe | None = None
    fatal: Fault | None = None


@dataclass(frozen=True)
class Loss:
    """A agent is gone. It was `silent` if Ray has not noticed yet, and its node `unusable` if it could not be built."""

    reason: str
    answered: bool
    silent: bool = False
    unusable: bool = False


@dataclass
class Outgoing:
    """One exchange with the Ray driver, in the order in which it is carried out."""

    dismiss: list[int] = field(default_factory=list)
    start: list[NodeAssignment] = field(default_factory=list)
    commands: dict[int, NodeCommands] = field(default_factory=dict)


@dataclass
class Incoming:
    """`closed` are dismissed agents whose envs are now gone. `nodes` is given about once a second."""

    reports: dict[int, NodeReport] = field(default_factory=dict)
    losses: dict[int, Loss] = field(default_factory=dict)
    closed: list[int] = field(default_factory=list)
    nodes: list[Node] | None = None
