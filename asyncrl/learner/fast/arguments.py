"""The arguments of a gradient step: tensors, in sequences and dataclasses."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[Any, ...]
Signature = tuple[torch.Size, ...]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
        elif fields := getattr(value, "__dataclass_fields__", None):
            found += tensors_in([getattr(value, name) for name in fields])
        elif value is not None:
            raise TypeError(f"a replayable gradient step takes only tensors, and was given a {type(value).__name__}")
    return found


def copied(arguments: Arguments) -> Arguments:
    """The same structure, on contiguous tensors that share no memory."""
    clones = {id(x): x.detach().clone(memory_format=torch.contiguous_format) for x in tensors_in(arguments)}
    return copy.deepcopy(arguments, clones)
