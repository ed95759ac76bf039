"""The rollout: the one contract between collecting and learning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ArraySpec = tuple[tuple[int, ...], str]
Allocate = Callable[[tuple[int, ...], str], Array]
A = TypeVar("A")
B = TypeVar("B")


@dataclass(frozen=True)
class Shapes:
    """The sizes of one step of one env, and of the weights. They follow from the spaces and the model."""

    obs: Sequence[ArraySpec]
    action: int
    behaviour: int
    state: int
    weights: dict[str, ArraySpec]
    info: int = 0


@dataclass
class Rollout(Generic[A]):
    """T real transitions in each of B columns, time-major. One column is one env; nothing is normalised.

    Row t + 1 of `obs` follows row t, except after an episode's end, where it starts the next episode.
    """

    obs: list[A]
    """[T + 1, B, ...] for each leaf of the observation, then the action mask if the env has one."""
    actions: A
    """[T, B, A]: the raw sample, before it was fitted into the action space."""
    behaviour: A
    """[T, B, P]: the distribution that the action was drawn from. P is 0 for a model that has no use for it."""
    versions: A
    """[T, B]: the version of the weights behind that distribution."""
    rewards: A
    """[T, B]"""
    terminated: A
    """[T, B]"""
    truncated: A
    """[T, B]: cut off and not terminated, so the value of `final_obs` still counts."""
    final_obs: list[A]
    """The true last observation where `truncated`: [T, B, ...] in a slot, [K, ...] in row order in a batch."""
    episode_returns: A
    """[T, B]: the episode's total reward, where one ended."""
    episode_lengths: A
    """[T, B]: likewise."""
    episode_infos: A
    """[T, B, I]: likewise the numbers under `log.info_keys`, or NaN."""
    state: A
    """[B, S]: the policy's memory before row 0."""
    envs: A
    """[B]: the env index."""
    incarnations: A
    """[B]: changes when that env is rebuilt. With `envs` it names the stream that a column continues."""

    def map(self, change: Callable[[A], B]) -> Rollout[B]:
        changed: dict[str, Any] = {
            name: [change(leaf) for leaf in value] if isinstance(value, list) else change(value)
            for name, value in vars(self).items()
        }
        return Rollout(**changed)


def allocate(shapes: Shapes, steps: int, columns: int, new: Allocate = np.zeros) -> Rollout[Array]:
    grid = (steps, columns)
    return Rollout(
        obs=[new((steps + 1, columns, *shape), dtype) for shape, dtype in shapes.obs],
        actions=new((*grid, shapes.action), "float32"),
        behaviour=new((*grid, shapes.behaviour), "float32"),
        versions=new(grid, "int64"),
        rewards=new(grid, "float32"),
        terminated=new(grid, "bool"),
        truncated=new(grid, "bool"),
        final_obs=[new((*grid, *shape), dtype) for shape, dtype in shapes.obs],
        episode_returns=new(grid, "float64"),
        episode_lengths=new(grid, "int64"),
        episode_infos=new((*grid, shapes.info), "float64"),
        state=new((columns, shapes.state), "float32"),
        envs=new((columns,), "int64"),
        incarnations=new((columns,), "int64"),
    )


def window(store: Rollout[Array], first: int, width: int) -> Rollout[Array]:
    """A writable view of adjacent columns."""
    columns = slice(first, first + width)
    return by_column(store, lambda array: array[:, columns], lambda array: array[columns])


def gather(store: Rollout[Array], columns: Sequence[int]) -> Rollout[Array]:
    """A batch: a private copy of the columns, with `final_obs` packed."""
    index = np.asarray(columns)
    batch = by_column(store, lambda array: array.take(index, 1), lambda array: array[index], skip="final_obs")
    rows, places = batch.truncated.nonzero()
    batch.final_obs = [leaf[rows, index[places]] for leaf in store.final_obs]
    return batch


def scatter(batch: Rollout[Array], store: Rollout[Array], columns: Sequence[int]) -> None:
    """The reverse of `gather`."""
    index, (rows, places) = np.asarray(columns), batch.truncated.nonzero()
    for name, value in vars(batch).items():
        at = index if name in PER_COLUMN else (rows, index[places]) if name == "final_obs" else (slice(None), index)
        into = getattr(store, name)
        for leaf, into_leaf in zip(value, into, strict=True) if isinstance(value, list) else [(value, into)]:
            into_leaf[at] = leaf


def final_rows(truncated: Any) -> Any:
    """[T, B]: the place in a batch's `final_obs` of each truncated step. Takes an array or a tensor."""
    return truncated.flatten().cumsum(0).reshape(truncated.shape) - 1


def copy_column(source: Rollout[Array], column: int, target: Rollout[Array], place: int) -> None:
    for name, value in vars(source).items():
        into = getattr(target, name)
        if name in PER_COLUMN:
            into[place] = value[column]
        elif not isinstance(value, list):
            into[:, place] = value[:, column]
        else:
            rows = source.truncated[:, column] if name == "final_obs" else slice(None)
            for leaf, into_leaf in zip(value, into, strict=True):
                into_leaf[rows, place] = leaf[rows, column]


PER_COLUMN = ("state", "envs", "incarnations")


def by_column(store: Rollout[A], timed: Callable[[A], A], untimed: Callable[[A], A], skip: str = "") -> Rollout[A]:
    parts: dict[str, Any] = dict(vars(store))
    for name, value in parts.items():
        if name != skip:
            pick = untimed if name in PER_COLUMN else timed
            parts[name] = [pick(leaf) for leaf in value] if isinstance(value, list) else pick(value)
    return Rollout(**parts)
