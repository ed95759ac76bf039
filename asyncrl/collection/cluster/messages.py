"""What the supervisor and the hosts on its nodes say to each other. Ray carries it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from asyncrl.collection.ledger import Grant
from asyncrl.collection.placement import Placement
from asyncrl.collection.pool import CollectionPlan, EnvProbe
from asyncrl.errors import Fault
from asyncrl.process.supervised import ChildStatus
from asyncrl.recipe import EnvRecipe
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array
from asyncrl.seeds import Seeds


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
    """What one host is for. `number` never repeats in a run. With no `plan`, it only samples the first env."""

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


@dataclass
class NodeCommands:
    """To a host. Each grant lets a worker make one rollout, which is the back-pressure."""

    grants: dict[int, Grant] = field(default_factory=dict)
    replace: list[int] = field(default_factory=list)
    config: bytes | None = None
    wants_stacks: bool = False


@dataclass
class NodeReport:
    """From a host: all that happened since its last report. `rollouts` holds the columns of those that `filled`."""

    status: list[dict[str, Any]] = field(default_factory=list)
    child_statuses: list[ChildStatus] = field(default_factory=list)
    asking: list[int] = field(default_factory=list)
    filled: list[int] = field(default_factory=list)
    abandoned: list[int] = field(default_factory=list)
    rollouts: Rollout[Array] | None = None
    faults: list[tuple[Fault, bool]] = field(default_factory=list)
    warnings: list[Fault] = field(default_factory=list)
    outputs: dict[str, bytes] = field(default_factory=dict)
    stacks: list[dict[str, object]] | None = None
    sample: EnvProbe | None = None
    fatal: Fault | None = None


@dataclass(frozen=True)
class Loss:
    """A host is gone. It was `silent` if Ray has not noticed yet, and its node `unusable` if it could not be built."""

    reason: str
    answered: bool
    silent: bool = False
    unusable: bool = False


@dataclass
class Outgoing:
    """One exchange with the link, in the order in which it is carried out."""

    dismiss: list[int] = field(default_factory=list)
    hire: list[NodeAssignment] = field(default_factory=list)
    mail: dict[int, NodeCommands] = field(default_factory=dict)


@dataclass
class Incoming:
    """`closed` are dismissed hosts whose envs are now gone. `nodes` is given about once a second."""

    reports: dict[int, NodeReport] = field(default_factory=dict)
    losses: dict[int, Loss] = field(default_factory=dict)
    closed: list[int] = field(default_factory=list)
    nodes: list[Node] | None = None
