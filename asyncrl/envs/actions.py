"""From the policy's raw samples to actions inside the env's space."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from asyncrl.envs.spaces import Leaf, Spaces
from asyncrl.errors import BadPolicy
from asyncrl.rollout.data import Array

#: A wider Box says "unbounded" with a large number, and stretching samples over it would help nobody.
_WIDEST_RANGE = 1e9
_NOT_FINITE = "the model gave a NaN or an infinity for an observation that was finite"


class ActionDecoder:
    """Turns raw samples [B, A] into B actions. They share no memory with the samples, so an env may change them.

    Each has the type that the space's `sample()` has.
    """

    def __init__(self, spaces: Spaces) -> None:
        self._tree, self._continuous = spaces.action, spaces.continuous
        self._nested = "items" in spaces.action.description
        self._parts = [(_numbers if x.kind == "Box" else _choices)(x, columns) for x, columns in raw_columns(spaces)]

    def __call__(self, raw: Array) -> Sequence[Any]:
        if self._continuous and not math.isfinite(np.vdot(raw, raw)):
            raise BadPolicy(_NOT_FINITE)
        if not self._nested:
            return self._parts[0](raw)
        return [self._tree.assemble(values) for values in zip(*(part(raw) for part in self._parts), strict=True)]

    def stacked(self, raw: Array) -> Any:
        """The B actions as a vector env takes them: an array [B, ...] for each leaf."""
        if self._continuous and not math.isfinite(np.vdot(raw, raw)):
            raise BadPolicy(_NOT_FINITE)
        pairs = zip(self._tree.leaves, self._parts, strict=True)
        return self._tree.assemble([np.array(part(raw), leaf.dtype).reshape(-1, *leaf.shape) for leaf, part in pairs])


class _Choice(int):
    """An int, which JSON takes, with the methods of the NumPy integer that an env may expect, such as `item`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.int64(self), name)


def with_python_ints(action: Any) -> Any:
    """An action as a loaded policy returns it."""
    if isinstance(action, dict):
        return {key: with_python_ints(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(map(with_python_ints, action))
    return _Choice(action) if isinstance(action, np.integer) else action


def random_raw_action(spaces: Spaces, mask: Array | None, random: np.random.Generator) -> Array:
    """One raw sample [1, A] among the allowed actions."""
    scores = random.random(sum(spaces.choices)) + (0 if mask is None else mask)
    picks = [part.argmax() for part in np.split(scores, np.cumsum(spaces.choices, dtype=int))[:-1]]
    return np.array([[*picks, *random.uniform(-1, 1, spaces.continuous)]], np.float32)


def all_bounded(spaces: Spaces) -> bool:
    """Whether every action is a number between two bounds, as `sac` needs."""
    return not spaces.choices and all(is_bounded(leaf).all() for leaf in spaces.action.leaves)


def is_bounded(leaf: Leaf) -> Array:
    """For each element of a Box, flattened."""
    bounded: Array = leaf.high.astype(np.float64) / 2 - leaf.low.astype(np.float64) / 2 <= _WIDEST_RANGE / 2
    return bounded.ravel()


def raw_columns(spaces: Spaces) -> Iterator[tuple[Leaf, slice]]:
    """Each leaf of the action, with its place in a raw sample."""
    offsets = {False: 0, True: len(spaces.choices)}
    for leaf in spaces.action.leaves:
        is_box = leaf.kind == "Box"
        yield leaf, slice(offsets[is_box], offsets[is_box] + leaf.size)
        offsets[is_box] += leaf.size


def box_mapping(leaf: Leaf) -> list[Array]:
    """low, high, scale and centre, for `clip(raw * scale + centre, low, high)`.

    -1 and 1 are the bounds. With one bound, 0 lies a unit inside it; with none, a sample is the action.
    """
    low, high = (bound.astype(np.float64).ravel() for bound in (leaf.low, leaf.high))
    near_low, near_high, bounded = np.clip(low, -1e300, 1e300), np.clip(high, -1e300, 1e300), is_bounded(leaf)
    scale = np.where(bounded, (near_high - near_low) / 2, 1.0)
    centre = np.where(bounded, near_low + scale, np.minimum(np.maximum(0.0, near_low + 1), near_high - 1))
    return [part.astype(np.float32 if leaf.dtype == np.float32 else np.float64) for part in (low, high, scale, centre)]


def _choices(leaf: Leaf, columns: slice) -> Callable[[Array], Any]:
    if leaf.kind == "Discrete":
        start, column, dtype = int(leaf.low), columns.start, leaf.dtype
        if not start:
            return lambda raw: raw[:, column].astype(dtype)
        return lambda raw: (raw[:, column].astype(np.int64) + start).astype(dtype)
    return lambda raw: list((raw[:, columns].astype(np.int64).reshape(-1, *leaf.shape) + leaf.low).astype(leaf.dtype))


def _numbers(leaf: Leaf, columns: slice) -> Callable[[Array], list[Any]]:
    low, high, scale, centre = box_mapping(leaf)
    whole, stretched, shape = leaf.dtype.kind != "f", bool((scale != 1).any() or centre.any()), (-1, *leaf.shape)

    def decode(raw: Array) -> list[Any]:
        values = np.maximum(raw[:, columns] * scale + centre if stretched else raw[:, columns], low)
        np.minimum(values, high, out=values)
        values = (np.rint(values) if whole else values).astype(leaf.dtype, copy=False).reshape(shape)
        return list(values) if leaf.shape else [np.asarray(value) for value in values]

    return decode
