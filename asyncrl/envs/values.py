"""Reading the values that an env returns. What has one clear meaning is accepted, and the rest is refused by name."""

import contextlib
import reprlib
from collections.abc import Mapping, Sized
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from asyncrl.errors import BadData
from asyncrl.rollout.data import Array

_FLAGS = (bool, np.bool_)
_REALS = (int, float, np.integer, np.floating, np.bool_, Decimal, Fraction)
_SEQUENCES = (list, tuple)
_NO_ARRAY = (ValueError, TypeError, RuntimeError)


def as_numbers(value: Any, name: str) -> Array:
    """An array of bools, whole numbers or floats. It may share memory with `value`."""
    try:
        if type(value) is not np.ndarray:
            value = _without_gradient(value)
        array = np.asarray(value)
        if array.dtype.kind == "O":  # such as a row of a table in which another column holds text
            array = np.asarray(array.tolist())
        if array.dtype.kind in "biuf":
            return array
    except _NO_ARRAY:
        pass
    with contextlib.suppress(*_NO_ARRAY):
        if (array := np.asarray(_nested_lists(value))).dtype.kind in "biuf":
            return array
    raise BadData(f"{name} is {reprlib.repr(value)}, expected numbers")


def as_shaped(value: Any, shape: tuple[int, ...], name: str) -> Array:
    """Axes of length 1 may be added or missing. Nothing is broadcast or flattened."""
    array = as_numbers(value, name)
    if array.shape == shape:
        return array
    if array.squeeze().shape != tuple([length for length in shape if length != 1]):
        raise BadData(f"{name} has shape {array.shape}, expected {shape}")
    return array.reshape(shape)


def as_number(value: Any, name: str) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        return float(number if isinstance(number, _REALS) else as_numbers(value, name).item())
    except (*_NO_ARRAY, OverflowError, BadData):
        raise BadData(f"{name} is {reprlib.repr(value)}, expected one number") from None


def as_flag(value: Any, name: str) -> bool:
    if isinstance(value, _FLAGS):
        return bool(value)
    if is_empty(value):
        return False
    with contextlib.suppress(BadData):
        if (number := as_number(value, name)) in (0, 1):
            return bool(number)
    raise BadData(f"{name} is {reprlib.repr(value)}, expected True or False")


def as_info(value: Any) -> Mapping[str, Any]:
    """Only a mapping has anything that asyncrl could read."""
    return value if isinstance(value, Mapping) else {}


def is_empty(value: Any) -> bool:
    try:
        return value is None or (isinstance(value, Sized) and not len(value))
    except TypeError:  # an array with no axes
        return False


def is_several(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 1
    return isinstance(value, list | tuple | dict) and len(value) > 1


def _without_gradient(value: Any) -> Any:
    """NumPy cannot read a torch tensor that has a gradient or is on a GPU."""
    return value.numpy(force=True) if hasattr(value, "requires_grad") else value


def _nested_lists(value: Any) -> Any:
    """Python's numbers in lists, with no list of one: `[x, np.array([y])]` becomes `[x, y]`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, _SEQUENCES):
        return _nested_lists(value[0]) if len(value) == 1 else [_nested_lists(part) for part in value]
    return float(value) if isinstance(value, Decimal | Fraction) else value
