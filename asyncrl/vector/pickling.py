"""Pickling what is sent at every step. NumPy's own way takes longer than a step of a quick env."""

import copyreg
import io
import pickle
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from asyncrl.rollout.data import Array


def pack(values: Any) -> Any:
    """One value for each env, as a list or as the rows of an array."""
    if type(values) is np.ndarray and values.dtype.kind in "biuf":
        return values.tobytes(), values.dtype.str, values.shape
    return list(values)


def unpack(packed: Any) -> Sequence[Any]:
    return _array(*packed) if type(packed) is tuple else packed  # type: ignore[return-value]


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, bytearray(data))


def _reduce_array(array: Array) -> Any:
    return (_array, pack(array)) if array.dtype.kind in "biuf" else array.__reduce__()


class _Pickler(pickle.Pickler):
    dispatch_table = {  # noqa: RUF012
        **copyreg.dispatch_table,
        np.ndarray: _reduce_array,
        np.float64: lambda value: (np.float64, (float(value),)),
        np.float32: lambda value: (np.float32, (float(value),)),
        np.int64: lambda value: (np.int64, (int(value),)),
    }


def dumps(value: Any) -> bytes:
    """For what a worker sends. A class from the user's script cannot be found by name there, and goes by value."""
    try:
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:
        return by_value(value)
    return file.getvalue()


def by_value(value: Any) -> bytes:
    """For what the user's thread sends, which may be defined in a script that no worker imports."""
    data: bytes = cloudpickle.dumps(value)
    return data


def portable(info: Any, on_replaced: Callable[[Any], None]) -> Any:
    """The info with its text in place of each value that cannot be pickled."""

    def convert(key: Any, value: Any) -> Any:
        try:
            dumps(value)
        except Exception:
            if isinstance(value, dict):
                return portable(value, on_replaced)
            on_replaced(key)
            return reprlib.repr(value)
        return value

    return {key: convert(key, value) for key, value in info.items()}
