"""Copying observations into rows of arrays, and refusing those that are wrong."""

import contextlib
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from asyncrl.envs import text
from asyncrl.envs.spaces import Description, Leaf, Spaces
from asyncrl.envs.values import as_numbers, as_shaped
from asyncrl.errors import BadData
from asyncrl.rollout.data import Array

#: The network computes in float32, where anything larger is infinite.
LARGEST = float(np.finfo(np.float32).max)
_WHOLE = (int, np.integer)
Write = Callable[[Any, list[Array], int], None]


class Observations:
    """`write` checks structure, shape and type. Values are checked by `first_non_finite`, for many rows at once."""

    def __init__(self, spaces: Spaces) -> None:
        self._tree, self._choices = spaces.observation, spaces.choices
        leaves = spaces.observation.leaves
        self._floats = [(k, leaf) for k, leaf in enumerate(leaves) if leaf.dtype.kind == "f"]
        self._group_starts = np.cumsum([0, *spaces.choices[:-1]])
        writers = [_writer(leaf, k) for k, leaf in enumerate(leaves)]
        self._writers = list(zip(leaves, writers, strict=True))
        self._tuples = tuples = list(_tuples(spaces.observation.description, ()))

        def write_tree(obs: Any, rows: list[Array], i: int) -> None:
            for leaf, write in zip(leaves, writers, strict=True):
                write(_descend(obs, leaf), rows, i)
            if tuples:
                _refuse_extra_items(obs, tuples)

        self.write: Write = write_tree if "items" in spaces.observation.description else writers[0]

    def write_terminal(self, obs: Any, rows: list[Array], i: int) -> None:
        """Nothing is learned from what follows a terminated step. If that is invalid, the row keeps what it held."""
        before = [leaf[i].copy() for leaf in rows]
        try:
            self.write(obs, rows, i)
            if not self.first_non_finite([leaf[i : i + 1] for leaf in rows]):
                return
        except BadData:
            pass
        for leaf, value in zip(rows, before, strict=True):
            leaf[i] = value

    def write_all(self, batch: Any, rows: list[Array], terminated: Array | None = None) -> None:
        """Every row at once, from a vector env. Those that have `terminated` are as for `write_terminal`."""
        if terminated is None or not terminated.any():
            return self._write_batch(batch, rows)
        before = [leaf[terminated] for leaf in rows]
        with contextlib.suppress(BadData):
            self._write_batch(batch, rows)
            if not self.first_non_finite(rows):
                return None
        for leaf, values in zip(rows, before, strict=True):
            leaf[terminated] = values
        columns = [_rows_in(batch, leaf, len(terminated)) for leaf, _ in self._writers]
        for i, parts in enumerate(zip(*columns, strict=True)):
            (self.write_terminal if terminated[i] else self.write)(self._tree.assemble(parts), rows, i)
        return None

    def write_mask(self, mask: Any, rows: list[Array], i: int, *, final: bool = False) -> None:
        """A mask is flat, or has one part for each choice. After an episode's last step it may allow nothing.

        A choice that has no allowed value, beside others that have, plays no part in this step and is left free.
        """
        row = rows[-1][i]
        flat = mask if type(mask) is np.ndarray and mask.ndim == 1 and mask.dtype.kind in "biuf" else _flattened(mask)
        if flat.shape != row.shape:
            raise BadData(f"the action mask has {flat.size} entries, expected {row.size}")
        row[:] = flat
        if flat.dtype.kind != "b" and (row != flat).any():
            raise BadData(f"the action mask holds values other than 0 and 1: {reprlib.repr(flat.tolist())}")
        if not (allows := np.logical_or.reduceat(row, self._group_starts)).all():
            if not final and not allows.any():
                raise BadData("the action mask allows no action")
            row |= (~allows).repeat(self._choices)

    def first_non_finite(self, rows: list[Array]) -> tuple[int, str] | None:
        """The first row with a NaN or an infinity, and what is wrong with it."""
        for k, leaf in self._floats:
            values = rows[k]
            # One call clears nearly every batch: a sum of squares is finite only if all of its terms are.
            if float(np.vdot(values, values)) <= LARGEST:
                continue
            wrong = np.argwhere(~(np.abs(values, dtype=np.float64) <= LARGEST))
            if len(wrong):
                i, *place = wrong[0].tolist()
                value = values[tuple(wrong[0])]
                beyond = ", beyond float32" if np.isfinite(value) else ""
                return i, f"{leaf.name}{place or ''} is {str(value).replace('nan', 'NaN')}{beyond}"
        return None

    def _write_batch(self, batch: Any, rows: list[Array]) -> None:
        for (leaf, write), into in zip(self._writers, rows, strict=False):
            values = _descend(batch, leaf)
            if (
                leaf.kind == "Box"
                and type(values) is np.ndarray
                and (values.shape, values.dtype) == (into.shape, into.dtype)
            ):
                into[:] = values
                continue
            values = _rows_in(batch, leaf, len(into))
            if leaf.kind != "Text":
                with contextlib.suppress(BadData):  # the rows may differ in form, and a refusal is about one of them
                    into[:] = _conform(values, leaf, into.shape)
                    continue
            for i, value in enumerate(values):
                write(value, rows, i)
        _refuse_extra_items(batch, self._tuples)


def _tuples(node: Description, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], int]]:
    """The path and the length of each Tuple that has items."""
    if node["kind"] == "Tuple" and node["items"]:
        yield path, len(node["items"])
    for key, child in node.get("items", ()):
        yield from _tuples(child, (*path, key))


def _refuse_extra_items(obs: Any, tuples: list[tuple[tuple[Any, ...], int]]) -> None:
    """An extra key is known by its name, but any item of a tuple could be the extra one."""
    for path, length in tuples:
        if isinstance(found := reduce(getitem, path, obs), Sized) and len(found) > length:
            name = "observation" + "".join(f"[{key!r}]" for key in path)
            raise BadData(f"{name} has {len(found)} items, expected {length}")


def _writer(leaf: Leaf, k: int) -> Write:
    shape, dtype, ndarray = leaf.shape, leaf.dtype, np.ndarray
    also = np.dtype(np.float64) if dtype == np.float32 else dtype  # the commonest liberty, kept off the slow path
    low, high = (int(leaf.low), int(leaf.high)) if leaf.kind == "Discrete" else (0, 0)

    def write_box(value: Any, rows: list[Array], i: int) -> None:
        if type(value) is not ndarray or value.shape != shape or (value.dtype is not dtype and value.dtype is not also):
            value = _conform(value, leaf, shape)
        rows[k][i] = value

    def write_choices(value: Any, rows: list[Array], i: int) -> None:
        if not isinstance(value, _WHOLE) or shape or not low <= value <= high:
            value = _conform(value, leaf, shape)
        rows[k][i] = value

    def write_text(value: Any, rows: list[Array], i: int) -> None:
        if isinstance(value, list | tuple | np.ndarray) and (held := np.array(value, object)).size == 1:
            value = held.item()
        if not isinstance(value, str):
            raise BadData(f"{leaf.name} is {reprlib.repr(value)}, expected text")
        rows[k][i] = text.codes(value, shape[0], leaf.with_signs, leaf.name)

    return {"Box": write_box, "Text": write_text}.get(leaf.kind, write_choices)


def _descend(obs: Any, leaf: Leaf) -> Any:
    try:
        for key in leaf.path:
            obs = obs[key]
    except LookupError, TypeError:
        found = f"keys {list(obs)}" if isinstance(obs, dict) else reprlib.repr(obs)
        raise BadData(f"{leaf.name} is missing; found {found}") from None
    return obs


def _rows_in(batch: Any, leaf: Leaf, count: int) -> Any:
    values = _descend(batch, leaf)
    if (
        isinstance(values, Mapping)
        or not isinstance(values, Sized)
        or getattr(values, "ndim", 1) == 0
        or len(values) != count
    ):
        raise BadData(f"{leaf.name} is {reprlib.repr(values)}, expected {count} rows")
    return values


def _conform(value: Any, leaf: Leaf, shape: tuple[int, ...]) -> Array:
    """An array that the leaf can hold. A float that is too large becomes infinite, and is refused with the others."""
    array, dtype = as_shaped(value, shape, leaf.name), leaf.dtype
    if dtype.kind != "f" and array.dtype != dtype:
        with np.errstate(invalid="ignore", over="ignore"):
            lost = array.astype(dtype) != array
        if lost.any():
            raise BadData(f"{leaf.name} has dtype {array.dtype}, expected {dtype}, which cannot hold {array[lost][0]}")
    if leaf.kind != "Box":
        inside = (
            ((leaf.low <= array) & (array <= leaf.high)).all()
            if shape
            else leaf.low.item() <= array.item() <= leaf.high.item()
        )
        if not inside:
            raise BadData(f"{leaf.name} is {array}, expected {leaf.summary(bounds=True)}")
    return array


def _flattened(mask: Any) -> Array:
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask, key=str)]
    if isinstance(mask, np.ndarray) and mask.dtype.kind == "O":
        mask = mask.tolist()
    in_parts = isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0])
    if in_parts and (parts := [_flattened(part) for part in mask if part is not None]):
        return np.concatenate(parts)
    return as_numbers(mask, "the action mask").ravel()
