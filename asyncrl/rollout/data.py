"""The rollout: the one contract between collecting and learning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ArraySpec = tuple[tuple[int, ...], str]
Allocate = Callable[[tuple[int, ...], str], Array]


@dataclass(frozen=True)
class Shapes:
    """The sizes of one step of one env, and of the weights. They follow from the spaces and the model."""

    obs: Sequence[ArraySpec]
    action: int
    behaviour: int
    state: int
    weights: dict[str, ArraySpec]
    info: int = 0
    #: With several agents: each policy's shapes with its number of agents, and how many earlier versions are kept.
    #: `weights` are then those of all the policies, and the sizes above are 0.
    policies: tuple[tuple[Shapes, int], ...] = ()
    snapshots: int = 0
    #: The bytes that a step needs if goals are relabelled.
    hindsight: int = 0

    @property
    def streams(self) -> int:
        """How many each env has."""
        return sum(agents for _, agents in self.policies) or 1


class Axes(Enum):
    """How a field's leading axes are laid out."""

    COLUMN = "[B]"
    STEP = "[T, B]"
    OBSERVATION = "[T + 1, B]"
    #: [T, B] in shared memory, where only truncated steps are written. A batch packs those as [K], in row order.
    TRUNCATION = "[K]"

    @property
    def column_axis(self) -> int:
        return 0 if self is Axes.COLUMN else 1


def _declare(axes: Axes, dtype: str | None = None, width: str | None = None) -> Any:
    """`width` names the size in `Shapes` of a last axis. A field with no dtype has an array for each leaf."""
    return field(metadata={"axes": axes, "dtype": dtype, "width": width})


@dataclass
class Rollout[A]:
    """T real transitions in each of B columns, time-major. One column is one env; nothing is normalised.

    Row t + 1 of `obs` follows row t, except after a terminated or truncated step, where it starts the next episode.
    An episode that a fault cut short ends in a truncation whose `episode_lengths` is 0. So is that of a
    terminated step after which the env's episode goes on, as when an Atari game has lives left.
    """

    obs: list[A] = _declare(Axes.OBSERVATION)
    """[T + 1, B, ...] for each leaf of the observation, then the action mask if the env has one."""
    actions: A = _declare(Axes.STEP, "float32", "action")
    """[T, B, A]: the raw sample, before it was fitted into the action space."""
    behaviour: A = _declare(Axes.STEP, "float32", "behaviour")
    """[T, B, P]: the distribution that the action was drawn from. P is 0 for a model that has no use for it."""
    versions: A = _declare(Axes.STEP, "int64")
    """[T, B]: the version of the weights behind that distribution."""
    rewards: A = _declare(Axes.STEP, "float32")
    """[T, B]"""
    terminated: A = _declare(Axes.STEP, "bool")
    """[T, B]"""
    truncated: A = _declare(Axes.STEP, "bool")
    """[T, B]: cut off and not terminated, so the value of `final_obs` still counts."""
    final_obs: list[A] = _declare(Axes.TRUNCATION)
    """[K, ...] for each leaf: the true last observation of each truncated step, in row order."""
    episode_returns: A = _declare(Axes.STEP, "float64")
    """[T, B]: the episode's total reward, where one ended."""
    episode_lengths: A = _declare(Axes.STEP, "int64")
    """[T, B]: the episode's length where one ended, and 0 everywhere else."""
    episode_infos: A = _declare(Axes.STEP, "float64", "info")
    """[T, B, I]: where an episode ended, its logged `info` values, as `InfoReader` gives them."""
    hindsight: A = _declare(Axes.STEP, "uint8", "hindsight")
    """[T, B, H]: with `algo.relabel_goals`, the bytes of a `Goals.row`. Otherwise H is 0."""
    state: A = _declare(Axes.COLUMN, "float32", "state")
    """[B, S]: the policy's memory before row 0."""
    envs: A = _declare(Axes.COLUMN, "int64")
    """[B]: the env index."""
    incarnations: A = _declare(Axes.COLUMN, "int64")
    """[B]: a column continues that env's previous one, from its last observation, only if this is the same."""

    def map[B](self, change: Callable[[A], B]) -> Rollout[B]:
        return combine(lambda _, array: change(array), self)


_AXES: dict[str, Axes] = {declared.name: declared.metadata["axes"] for declared in fields(Rollout)}


def combine[B](change: Callable[..., B], *rollouts: Rollout[Any]) -> Rollout[B]:
    """A rollout of `change(axes, array, ...)`, called with the matching arrays of all the `rollouts`."""
    changed: dict[str, Any] = {}
    for name, axes in _AXES.items():
        values = [getattr(rollout, name) for rollout in rollouts]
        if isinstance(values[0], list):
            changed[name] = [change(axes, *leaves) for leaves in zip(*values, strict=True)]
        else:
            changed[name] = change(axes, *values)
    return Rollout(**changed)


def allocate(shapes: Shapes, steps: int, columns: int, new: Allocate = np.zeros) -> Rollout[Array]:
    """A store: columns to write into, with room for a final observation at every step."""
    leading = {Axes.COLUMN: (columns,), Axes.OBSERVATION: (steps + 1, columns)}
    arrays: dict[str, Any] = {}
    for declared in fields(Rollout):
        axes, dtype, width = declared.metadata.values()
        grid = leading.get(axes, (steps, columns))
        if dtype is None:
            arrays[declared.name] = [new((*grid, *shape), leaf_dtype) for shape, leaf_dtype in shapes.obs]
        else:
            arrays[declared.name] = new((*grid, getattr(shapes, width)) if width else grid, dtype)
    return Rollout(**arrays)


def window(store: Rollout[Array], columns: range) -> Rollout[Array]:
    """A writable view of adjacent columns."""
    part = slice(columns.start, columns.stop)
    return combine(lambda axes, array: array[part] if axes is Axes.COLUMN else array[:, part], store)


def gather(store: Rollout[Array], columns: Sequence[int] | Array) -> Rollout[Array]:
    """A batch: a private copy of the columns, with `final_obs` packed."""
    index = np.asarray(columns, int)
    rows, places = store.truncated[:, index].nonzero()

    def take(axes: Axes, array: Array) -> Array:
        return array[rows, index[places]] if axes is Axes.TRUNCATION else array.take(index, axes.column_axis)

    return combine(take, store)


def scatter(batch: Rollout[Array], store: Rollout[Array], columns: Sequence[int]) -> None:
    """The reverse of `gather`."""
    index = np.asarray(columns, int)
    rows, places = batch.truncated.nonzero()
    where: dict[Axes, Any] = {Axes.COLUMN: index, Axes.TRUNCATION: (rows, index[places])}

    def put(axes: Axes, array: Array, into: Array) -> None:
        into[where.get(axes, (slice(None), index))] = array

    combine(put, batch, store)


def final_rows(truncated: Any) -> Any:
    """[T, B]: the place in a batch's `final_obs` of each truncated step. Takes an array or a tensor."""
    return truncated.flatten().cumsum(0).reshape(truncated.shape) - 1
