"""Infos on their way to the user. One that holds only numbers travels packed, which is many times as fast."""

import struct
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

Info = dict[str, Any]
#: A layout names the keys and the types of the numbers in the bytes.
Packed = tuple[str, bytes]
#: Each type's letter in a layout, and its format for both `struct` and NumPy.
_TYPES: dict[type, tuple[str, str]] = {
    float: ("F", "d"),
    int: ("Q", "q"),
    bool: ("?", "?"),
    np.float64: ("d", "d"),
    np.float32: ("f", "f"),
    np.int64: ("q", "q"),
    np.int32: ("i", "i"),
}
_BY_LETTER = {letter: kind for kind, (letter, _) in _TYPES.items()}


def packed(info: Info) -> Info | Packed:
    """A copy, as the env may use its dict again."""
    values = info.values()
    if packer := _packer(*info, *map(type, values)):
        try:
            return packer[0], packer[1](*values)
        except struct.error:  # an int that is too large
            pass
    return dict(info)


def unpacked(info: Info | Packed) -> Info:
    if isinstance(info, dict):
        return info
    keys, kinds, _ = _read(info[0])
    values = struct.unpack(_format(kinds), info[1])
    return {key: kind(value) for key, kind, value in zip(keys, kinds, values, strict=True)}


def merge(count: int, infos: dict[int, Info | Packed], finals: dict[int, tuple[Any, Info]]) -> Info:
    """In Gymnasium's form: an array for each key, and a mask under `_key`. Both arguments go by position."""
    merged = _merge_packed(count, infos)
    if merged is not None and not finals:
        return merged
    batch = _Batch(count)
    if merged is None:
        merged = {}
        for position in sorted(infos):
            batch.add(merged, unpacked(infos[position]), position)
    for position in sorted(finals):
        obs, info = finals[position]
        batch.add(merged, {"final_obs": obs, "final_info": info}, position)
    return merged


class _Batch(VectorEnv[Any, Any, Any]):
    """Gymnasium's own way of adding an info, for a batch of any size."""

    def __init__(self, count: int) -> None:
        self.num_envs, self.add = count, self._add_info


def _merge_packed(count: int, infos: dict[int, Any]) -> Info | None:
    """None unless every info is packed, and each key has one type."""
    if len(infos) == count and (alike := _merge_alike([*map(infos.__getitem__, range(count))])):
        return alike
    layouts: defaultdict[str, list[int]] = defaultdict(list)
    for position in sorted(infos):
        if type(info := infos[position]) is dict:
            return None
        layouts[info[0]].append(position)
    merged: Info = {}
    for layout, positions in layouts.items():
        keys, _, dtype = _read(layout)
        table = np.frombuffer(b"".join([infos[position][1] for position in positions]), dtype)
        mask = np.zeros(count, bool)
        mask[positions] = True
        for key in keys:
            column = table[key]
            if key not in merged:
                merged[key], merged["_" + key] = np.zeros(count, column.dtype), mask.copy()
                merged[key][mask] = column
            elif merged[key].dtype == column.dtype:
                merged[key][mask] = column
                merged["_" + key] |= mask
            else:
                return None
    return merged


def _merge_alike(infos: list[Any]) -> Info | None:
    """The usual case, in which every env has a packed info and all have one layout."""
    if dict in map(type, infos):
        return None
    layouts, rows = zip(*infos, strict=True)
    if layouts.count(layouts[0]) < len(layouts):
        return None
    keys, _, dtype = _read(layouts[0])
    table, mask, merged = np.frombuffer(b"".join(rows), dtype), np.frombuffer(b"\1" * len(rows), bool), {}
    for key in keys:
        merged[key], merged["_" + key] = table[key].copy(), mask.copy()
    return merged


@lru_cache(maxsize=256)
def _packer(*keys_then_types: Any) -> tuple[str, Any] | None:
    keys, kinds = keys_then_types[: len(keys_then_types) // 2], keys_then_types[len(keys_then_types) // 2 :]
    plain_keys = all(type(key) is str and key.isprintable() and key[:1] not in "_" for key in keys)
    if not plain_keys or "final_obs" in keys or not all(kind in _TYPES for kind in kinds):
        return None
    return "\n".join((*keys, "".join(_TYPES[kind][0] for kind in kinds))), struct.Struct(_format(kinds)).pack


@lru_cache(maxsize=256)
def _read(layout: str) -> tuple[list[str], tuple[type, ...], np.dtype[Any]]:
    *keys, letters = layout.split("\n")
    kinds = tuple(_BY_LETTER[letter] for letter in letters)
    return keys, kinds, np.dtype(list(zip(keys, kinds, strict=True)))


@lru_cache(maxsize=256)
def _format(kinds: tuple[type, ...]) -> str:
    return "=" + "".join(_TYPES[kind][1] for kind in kinds)
