"""One stream's successive steps, as a replay takes them in, and many of those as the bytes of a saved record."""

import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from asyncrl.replay.stores import Layout
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array, final_rows

_BY_STEP = ("actions", "rewards", "terminated", "truncated", "hindsight")


@dataclass
class Column:
    """As a column of a `Rollout`: `obs` is [T + 1, ...], `final_obs` [K, ...], and the other arrays [T, ...]."""

    env: int
    incarnation: int
    obs: list[Array]
    final_obs: list[Array]
    actions: Array
    rewards: Array
    terminated: Array
    truncated: Array
    hindsight: Array

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.obs, *self.final_obs, *(getattr(self, x) for x in _BY_STEP)))

    def part(self, start: int, stop: int) -> Column:
        first, last = (np.count_nonzero(self.truncated[:row]) for row in (start, stop))
        return replace(
            self,
            obs=[leaf[start : stop + 1] for leaf in self.obs],
            final_obs=[leaf[first:last] for leaf in self.final_obs],
            **{name: getattr(self, name)[start:stop] for name in _BY_STEP},
        )


def columns_of(rollout: Rollout[Array]) -> list[Column]:
    finals, by_step = final_rows(rollout.truncated), [getattr(rollout, name) for name in _BY_STEP]
    columns = []
    for b, (env, incarnation) in enumerate(zip(rollout.envs.tolist(), rollout.incarnations.tolist(), strict=True)):
        rows = finals[:, b][rollout.truncated[:, b]]
        obs, final_obs = [leaf[:, b] for leaf in rollout.obs], [leaf[rows] for leaf in rollout.final_obs]
        columns.append(Column(env, incarnation, obs, final_obs, *(array[:, b] for array in by_step)))
    return columns


def pack(columns: Sequence[Column], layouts: Sequence[Layout]) -> bytes:
    """Each stream's columns are joined into one, so that an observation, or a frame of a stack, is written once."""
    columns = sorted(columns, key=lambda column: column.env)
    streams = [list(group) for _, group in itertools.groupby(columns, lambda x: (x.env, x.incarnation))]
    arrays: dict[str, Any] = {name: np.concatenate([getattr(column, name) for column in columns]) for name in _BY_STEP}
    arrays["streams"] = np.array([(x[0].env, x[0].incarnation, sum(map(len, x))) for x in streams])
    arrays["stacks"] = np.array([(-1 if x.axis is None else x.axis, x.frames) for x in layouts])
    for k, layout in enumerate(layouts):
        obs = np.concatenate([column.obs[k][bool(i) :] for stream in streams for i, column in enumerate(stream)])
        arrays[f"final_obs{k}"] = np.concatenate([column.final_obs[k] for column in columns])
        if layout.axis is None:
            arrays[f"obs{k}"] = obs
        else:
            arrays[f"obs{k}"], arrays[f"stack_ends{k}"] = _frames_of(np.moveaxis(obs, layout.axis + 1, 1))
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


def unpack(content: bytes) -> tuple[list[Column], list[Layout]]:
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        arrays = dict(archive)
    layouts, obs, final_obs = [], [], []
    for k, (axis, frames) in enumerate(arrays["stacks"].tolist()):
        final_obs.append(finals := arrays[f"final_obs{k}"])
        layouts.append(layout := Layout((finals.shape[1:], finals.dtype.name), None if axis < 0 else int(axis), frames))
        obs.append(arrays[f"obs{k}"])
        if layout.axis is not None:
            ids = arrays[f"stack_ends{k}"][:, None] + np.arange(-finals.shape[layout.axis + 1], 0)
            obs[k] = np.moveaxis(obs[k][ids], 1, layout.axis + 1)
    return list(_streams(arrays, obs, final_obs)), layouts


def _streams(arrays: Mapping[str, Array], obs: list[Array], final_obs: list[Array]) -> Iterator[Column]:
    step = final = 0
    for number, (env, incarnation, length) in enumerate(arrays["streams"].tolist()):
        by_step = {name: arrays[name][step : step + length] for name in _BY_STEP}
        finals = int(by_step["truncated"].sum())
        own_obs = [leaf[step + number : step + number + length + 1] for leaf in obs]
        yield Column(env, incarnation, own_obs, [leaf[final : final + finals] for leaf in final_obs], **by_step)
        step, final = step + length, final + finals


def _frames_of(stacks: Array) -> tuple[Array, Array]:
    """A row of frames in which each of `stacks` [N, depth, ...] is a window, and where each of those ends."""
    new = np.ones(stacks.shape[:2], bool)
    new[1:, :-1] = (stacks[1:, :-1] != stacks[:-1, 1:]).any(tuple(range(1, stacks.ndim)))[:, None]
    return stacks[new], new.sum(1).cumsum()
