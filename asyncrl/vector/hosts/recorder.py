"""Writing what the user's trainer does to each env into the journal, for `asyncrl reproduce`."""

import pickle
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space

from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.journal import Fingerprint, Reset
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.messages import EnvCall
from asyncrl.errors import ConfigError
from asyncrl.rollout.data import Array
from asyncrl.rollout.writer import ALL
from asyncrl.vector.buffers import ARRAY_SPACES
from asyncrl.vector.messages import Call
from asyncrl.vector.pickling import by_value, dumps

_PICKLED_ACTION_BYTES = 2048


class Recorder:
    """An action is kept as its numbers followed by the letter of their type or, if it is no array, as its pickle."""

    def __init__(self, local: LocalEnvs, indices: range, obs: list[Array], action_space: Space[Any]) -> None:
        self._journal, self._indices, self._all = local.journal, indices, list(indices)
        self._is_array = isinstance(action_space, ARRAY_SPACES)
        if self._is_array:
            shape = action_space.shape or ()
            width, dtype, decode = int(np.prod(shape)) + 1, "float64", pickle.dumps(partial(_from_numbers, shape))
        else:
            width, dtype, decode = _PICKLED_ACTION_BYTES, "uint8", pickle.dumps(_from_pickle)
        local.allot(indices, width)
        self._journal.allot(indices, width, dtype, decode)
        self._rows = np.zeros((len(indices), width), dtype)
        #: The part of the rows that holds numbers, and the type that their last column names.
        self._numbers = self._rows[:, :-1].reshape(len(indices), *shape) if self._is_array else None
        self._named_type: object = None
        self._fingerprint = Fingerprint([rows[indices.start : indices.stop] for rows in obs], len(indices))
        #: The envs that were last reset by themselves. A replay does that only when a step follows.
        self._reset_unnoted: set[int] = set()

    def steps(self, indices: list[int], actions: Sequence[Any], resetting: Collection[int]) -> None:
        """These envs are about to get these actions, which those that are `resetting` ignore."""
        which = ALL if indices == self._all else np.subtract(indices, self._indices.start)
        if which is ALL:
            self._journal.align()
        checks = self._fingerprint(which)
        for index in resetting:
            if index in indices:
                checks[indices.index(index)] = np.nan
        self._journal.record(which, self._encode(actions), checks)

    def own_reset(self, env: CheckedEnv) -> None:
        self._journal.mark(env.index, env.innermost)
        self._reset_unnoted.add(env.index)

    def reset(self, env: CheckedEnv, seed: int | None, options: Any) -> None:
        self._catch_up(env)
        if seed is None:
            self._journal.mark(env.index, env.innermost, always=True)
        self._journal.note(env.index, Reset(seed, None if options is None else by_value(options)))

    def call(self, env: CheckedEnv, call: Call) -> None:
        self._catch_up(env)
        arguments = by_value((call.args, call.kwargs))
        self._journal.note(
            env.index, EnvCall("set_attr" if call.action == "set" else "call", call.name, arguments, True)
        )

    def forget(self, index: int) -> None:
        self._reset_unnoted.discard(index)

    def _catch_up(self, env: CheckedEnv) -> None:
        if env.index in self._reset_unnoted and not env.steps:
            self._journal.note(env.index, Reset(None))
        self.forget(env.index)

    def _encode(self, actions: Sequence[Any]) -> Array:
        """A row of zeros stands for an action that does not fit. The env may well take it, so that is no error."""
        given: Any = actions
        numbers = self._numbers
        if numbers is not None and getattr(given, "dtype", 0) is self._named_type and given.shape == numbers.shape:
            numbers[...] = given
            return self._rows
        rows, self._named_type = self._rows[: len(actions)], None
        try:
            if self._is_array:
                numbers = np.asarray(actions)
                rows[:, :-1], self._rows[:, -1] = numbers.reshape(len(rows), -1), ord(numbers.dtype.char)
                self._named_type = numbers.dtype
            else:
                for row, data in zip(rows, map(dumps, actions), strict=True):
                    row[: len(data)] = np.frombuffer(data, np.uint8)
        except TypeError, ValueError:
            rows[:] = 0
        return rows


def _from_numbers(shape: tuple[int, ...], row: Array) -> Any:
    _require_kept(row[-1])
    return row[:-1].astype(chr(int(row[-1]))).reshape(shape)[()]


def _from_pickle(row: Array) -> Any:
    _require_kept(row[0])
    return pickle.loads(row.tobytes())


def _require_kept(sign: Any) -> None:
    if not sign:
        raise ConfigError("The fault cannot be repeated: an action before it was too large, or unlike its space.")
