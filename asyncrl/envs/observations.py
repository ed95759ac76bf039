"""Copying observations into rows of arrays, and refusing those that are wrong."""

from __future__ import annotations

import re
import reprlib
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from asyncrl.envs.spaces import TEXT_VOCABULARY, TEXT_WORDS, Leaf, Spaces
from asyncrl.errors import BadData
from asyncrl.rollout.data import Array

#: The network computes in float32, where anything larger is infinite.
LARGEST = float(np.finfo(np.float32).max)
_WHOLE = (int, np.integer)
Write = Callable[[Any, list[Array], int], None]


class Observations:
    """`write` checks structure, shape and type. Values are checked by `first_non_finite`, for many rows at once."""

    def __init__(self, spaces: Spaces) -> None:
        leaves = spaces.observation.leaves
        self._floats = [(k, leaf) for k, leaf in enumerate(leaves) if leaf.dtype.kind == "f"]
        self._group_starts = np.cumsum([0, *spaces.choices[:-1]])
        writers = [_writer(leaf, k) for k, leaf in enumerate(leaves)]
        self._writers = list(zip(leaves, writers, strict=True))

        def write_tree(obs: Any, rows: list[Array], i: int) -> None:
            for leaf, write in zip(leaves, writers, strict=True):
                write(_descend(obs, leaf), rows, i)

        self.write: Write = write_tree if "items" in spaces.observation.description else writers[0]

    def write_all(self, batch: Any, rows: list[Array]) -> None:
        """Every row at once, from a vector env."""
        for (leaf, write), into in zip(self._writers, rows, strict=False):
            values = _descend(batch, leaf)
            if leaf.kind == "Box" and getattr(values, "shape", None) == into.shape and values.dtype == into.dtype:
                into[:] = values
            elif not hasattr(values, "__len__") or len(values) != len(into):
                raise BadData(f"{leaf.name} is {reprlib.repr(values)}, expected {len(into)} rows")
            else:
                for i, value in enumerate(values):
                    write(value, rows, i)

    def write_mask(self, mask: Any, rows: list[Array], i: int, *, final: bool = False) -> None:
        """A mask is flat, or has one part for each choice. After an episode's last step it may allow nothing."""
        row = rows[-1][i]
        flat = _numeric(np.concatenate(_flat_parts(mask)) if mask is not None else None, "the action mask")
        if flat.shape != row.shape:
            raise BadData(f"the action mask has {flat.size} entries, expected {row.size}")
        row[:] = flat
        if flat.dtype.kind != "b" and (row != flat).any():
            raise BadData(f"the action mask holds values other than 0 and 1: {reprlib.repr(flat.tolist())}")
        if not np.logical_or.reduceat(row, self._group_starts).all():
            if not final:
                raise BadData("the action mask allows no action")
            row[:] = True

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


def _writer(leaf: Leaf, k: int) -> Write:
    shape, dtype, ndarray = leaf.shape, leaf.dtype, np.ndarray
    also = np.dtype(np.float64) if dtype == np.float32 else dtype  # the commonest liberty, kept off the slow path
    low, high = (int(leaf.low), int(leaf.high)) if leaf.kind == "Discrete" else (0, 0)

    def write_box(value: Any, rows: list[Array], i: int) -> None:
        if type(value) is not ndarray or value.shape != shape or (value.dtype is not dtype and value.dtype is not also):
            value = _conform(value, leaf)
        rows[k][i] = value

    def write_choices(value: Any, rows: list[Array], i: int) -> None:
        if not isinstance(value, _WHOLE) or shape or not low <= value <= high:
            value = _conform(value, leaf)
            if ((value < leaf.low) | (value > leaf.high)).any():
                raise BadData(f"{leaf.name} is {value}, expected {leaf.summary(bounds=True)}")
        rows[k][i] = value

    def write_text(value: Any, rows: list[Array], i: int) -> None:
        if not isinstance(value, str):
            raise BadData(f"{leaf.name} is {reprlib.repr(value)}, expected text")
        rows[k][i] = _word_codes(value)

    return {"Box": write_box, "Text": write_text}.get(leaf.kind, write_choices)


def _descend(obs: Any, leaf: Leaf) -> Any:
    try:
        for key in leaf.path:
            obs = obs[key]
    except (LookupError, TypeError):
        found = f"keys {list(obs)}" if isinstance(obs, dict) else reprlib.repr(obs)
        raise BadData(f"{leaf.name} is missing; found {found}") from None
    return obs


def _conform(value: Any, leaf: Leaf) -> Array:
    array = _numeric(value, leaf.name)
    if array.shape != leaf.shape:
        raise BadData(f"{leaf.name} has shape {array.shape}, expected {leaf.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(leaf.dtype)
    if leaf.dtype.kind != "f" and (lost := cast != array).any():
        raise BadData(f"{leaf.name} has dtype {array.dtype}, expected {leaf.dtype}, which cannot hold {array[lost][0]}")
    return cast


def _numeric(value: Any, name: str) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf":
        raise BadData(f"{name} is {reprlib.repr(value)}, expected numbers")
    return array


def _flat_parts(mask: Any) -> list[Array]:
    if isinstance(mask, dict):
        mask = [mask[key] for key in sorted(mask, key=str) if mask[key] is not None]
    if isinstance(mask, list | tuple) and mask and not np.isscalar(mask[0]):
        return [flat for part in mask if part is not None for flat in _flat_parts(part)]
    return [np.ravel(mask)]


@lru_cache(maxsize=4096)
def _word_codes(text: str) -> Array:
    """The first words, each hashed to a code that is the same in every process. 0 pads."""
    codes = np.zeros(TEXT_WORDS, np.int16)
    words = re.findall(r"\w+", text.lower())[:TEXT_WORDS]
    codes[: len(words)] = [1 + zlib.crc32(word.encode()) % (TEXT_VOCABULARY - 1) for word in words]
    return codes
