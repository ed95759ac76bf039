"""Observation and action spaces as trees of leaves, built from a description that JSON can hold."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from asyncrl.rollout.data import Array, ArraySpec

#: An env's spaces as plain data. `Spaces` interprets it.
Description = dict[str, Any]
Kind = Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text"]


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array. For all but Box, `low` and `high` are the least and the greatest whole value."""

    name: str
    path: tuple[Any, ...]
    kind: Kind
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    low: Array
    high: Array
    #: For Text: whether signs and capitals count.
    with_signs: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def choices(self) -> list[int]:
        """How many values each element can take."""
        return [int(high) - int(low) + 1 for low, high in zip(self.low.flat, self.high.flat, strict=True)]

    def summary(self, *, bounds: bool) -> str:
        if self.kind == "Text":
            return f"Text of up to {self.size} {'tokens' if self.with_signs else 'words'}"
        text = f"{self.kind}{self.shape or ''} {self.dtype}"
        if self.kind == "Box" and not bounds:
            return text
        return f"{text} from {compact(self.low)} to {compact(self.high)}"


class Tree:
    def __init__(self, name: str, description: Description) -> None:
        self.description = description
        self.leaves = list(_leaves(description, name, ()))

    def assemble(self, values: Sequence[Any]) -> Any:
        """Nest one value per leaf in the shape of the space."""
        return _assemble(self.description, iter(values))


class Spaces:
    def __init__(self, description: Description) -> None:
        self.description = description
        self.observation = Tree("observation", description["observation"])
        self.action = Tree("action", description["action"])
        #: Where the action mask comes from: "info", "observation", "method" or None.
        self.mask: str | None = description["mask"]
        #: A raw action is one index for each of these categorical choices, then `continuous` numbers.
        self.choices = [n for leaf in self.action.leaves if leaf.kind != "Box" for n in leaf.choices]
        self.continuous = sum(leaf.size for leaf in self.action.leaves if leaf.kind == "Box")

    @property
    def obs_specs(self) -> list[ArraySpec]:
        specs = [(leaf.shape, leaf.dtype.name) for leaf in self.observation.leaves]
        return [*specs, ((sum(self.choices),), "bool")] if self.mask else specs

    def new_rows(self, count: int) -> list[Array]:
        """Arrays for `count` observations, filled with valid ones."""
        rows = [np.zeros((count, *x.shape), x.dtype).clip(x.low, x.high) for x in self.observation.leaves]
        return [*rows, np.ones((count, sum(self.choices)), bool)] if self.mask else rows

    def summary(self) -> dict[str, str]:
        """All that a model depends on, by field. The bounds of an observed Box are not part of it."""
        fields = {leaf.name: leaf.summary(bounds=False) for leaf in self.observation.leaves}
        fields |= {leaf.name: leaf.summary(bounds=True) for leaf in self.action.leaves}
        return fields | ({"action mask": "present"} if self.mask else {})

    def differences(self, expected: Spaces) -> str:
        ours, theirs = self.summary(), expected.summary()
        return "; ".join(
            f"{name} is {ours.get(name, 'absent')}, expected {theirs.get(name, 'absent')}"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        )


def compact(bound: Array) -> Any:
    """A bound as one number where all its elements agree, and as nested lists otherwise."""
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def _leaves(node: Description, name: str, path: tuple[Any, ...]) -> Iterator[Leaf]:
    if "items" in node:
        for key, child in node["items"]:
            yield from _leaves(child, f"{name}[{key!r}]", (*path, key))
    else:
        shape, dtype = tuple(node["shape"]), np.dtype(node["dtype"])
        low, high = (np.broadcast_to(np.array(node[side], dtype), shape) for side in ("low", "high"))
        yield Leaf(name, path, node["kind"], shape, dtype, low, high, node.get("with_signs", False))


def _assemble(node: Description, values: Iterator[Any]) -> Any:
    if node["kind"] == "Dict":
        parts = {key: _assemble(child, values) for key, child in node["items"]}
        return {key: parts[key] for key in node["order"]} if "order" in node else parts
    if node["kind"] == "Tuple":
        return tuple(_assemble(child, values) for _, child in node["items"])
    return next(values)
