"""What was done to each env of a process, kept in shared memory so that a fault can be repeated, even a crash.

The process calls `allot` for the envs that it holds, `begin` before it builds one, and `record` before each step.
`note` adds an explicit reset or a call, and `mark` comes before a reset that follows an episode's end. `recording`
gives one env's part, in that process or in the supervisor. Put it in `Fault.journal`, and `EnvProcess` keeps it.
"""

import pickle
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from asyncrl.envs.messages import EnvCall
from asyncrl.rollout.data import Array
from asyncrl.rollout.writer import ALL, Positions

_HEADER_BYTES, _NOTES_BYTES, _MOST_NOTES_BYTES = 1 << 16, 1 << 22, 1 << 18
_FIRST, _COUNT, _ACTIVE, _FORMAT_BYTES = range(4)
_MOST_EVENTS, _MOST_ARGUMENT_BYTES = 64, 1024
#: Marks cost time, so they are made at most this often, unless that env's last one is half way out of its ring.
_MARK_EVERY_S = 0.05
_SAMPLED_VALUES = 256
_GLOBALS = ("random", "numpy.random")


@dataclass(frozen=True)
class Reset:
    """`options` are pickled. `global_seed` went to the process-wide generators just before."""

    seed: int | None
    options: bytes | None = None
    global_seed: int | None = None


@dataclass(frozen=True)
class Mark:
    """The state of an env's random generators, by attribute, before the reset that starts an episode."""

    generators: dict[str, Any]


@dataclass
class Life:
    """One env, or one vector, from its construction. `calls` were made before its first reset, which had `seed`."""

    envs: range
    seed: int | None
    calls: tuple[EnvCall, ...]
    start: int
    vector: bool = False
    #: Each with the number of the entry that it came before. They are not `complete` once the oldest are dropped.
    events: list[tuple[int, Reset | Mark | EnvCall]] = field(default_factory=list)
    complete: bool = True

    def with_calls(self, change: Callable[[EnvCall], EnvCall]) -> Life:
        events = [(entry, change(event) if isinstance(event, EnvCall) else event) for entry, event in self.events]
        return replace(self, calls=tuple(map(change, self.calls)), events=events)

    def last_start(self) -> int | None:
        """The place in `events` of the latest from which an episode can be played again."""
        places = reversed(range(len(self.events)))
        return next((place for place in places if _fixes_episode(self.events[place][1])), None)


@dataclass(frozen=True)
class Recording:
    """A life's entries from number `first` on: `actions` [N, envs, A], and `checks` [N, envs] of what each answered.

    An entry whose check is NaN is padding. `decode` is a pickled function from a row of `actions` to the env's
    action, or None for the raw actions of a rollout.
    """

    life: Life
    first: int
    actions: Array
    checks: Array
    decode: bytes | None


class Fingerprint:
    """One number for each row of observations, to tell when a repeated episode has gone another way."""

    def __init__(self, obs: list[Array], count: int = 1) -> None:
        """`count` is the number of rows, and is needed only if the observation holds no array."""
        rows = (leaf.reshape(len(leaf), -1) for leaf in obs if leaf.size)
        samples = [row[:, :: -(-row.shape[1] // _SAMPLED_VALUES)] for row in rows]
        self._parts = [(sample, _WEIGHTS[: sample.shape[1]]) for sample in samples]
        self._zeros = np.zeros(count, np.float32)

    def __call__(self, which: Positions = ALL) -> Array:
        total = None
        for sample, weights in self._parts:
            part = (sample if which is ALL else sample[which]).dot(weights)
            total = part if total is None else total + part
        return self._zeros[which].copy() if total is None else total


# Small enough that no sum of float32 values overflows.
_WEIGHTS = (1 + np.arange(_SAMPLED_VALUES, dtype=np.float32) * 0.618 % 1) / (4 * _SAMPLED_VALUES)


class Journal:
    """Each env has a ring of entries, one for each step, and a `Life` that is written out whenever it changes."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._header = memory[:32].cast("q")
        self._lives: dict[int, Life] = {}
        self._marked: dict[int, int] = {}
        self._marked_at = 0.0
        #: Whether every env has as many entries as the others.
        self._aligned = False
        self.envs = range(0)
        if self._header[_COUNT]:
            self._lay_out()

    def allot(self, envs: range, width: int, dtype: str = "float32", decode: bytes | None = None) -> None:
        """Share out the memory among these envs, whose actions have `width` numbers. Their lives so far are kept."""
        kept = [self._extract(life) for life in self._lives.values() if life.envs.start in envs]
        described = pickle.dumps((width, dtype, decode))
        self._header[_COUNT] = 0
        self._memory[32 : 32 + len(described)] = described
        self._header[_FIRST], self._header[_FORMAT_BYTES], self._header[_COUNT] = envs.start, len(described), len(envs)
        self._lay_out()
        self._counts[:] = self._lengths[:] = 0
        self._lives = {}
        for recording in kept:
            self._counts[part := self._positions(recording.life.envs)] = recording.first
            for actions, checks in zip(recording.actions, recording.checks, strict=True):
                self.record(part, actions, checks)
            self._write(recording.life)

    def begin(self, envs: range, seed: int | None, calls: tuple[EnvCall, ...] = (), *, vector: bool = False) -> None:
        """With no `seed`, the first reset is an explicit one."""
        part = self._positions(envs)
        self._counts[part] = self._marked[envs.start] = start = int(self._counts[part].max())
        self._header[_ACTIVE] = envs.start
        self._write(Life(envs, seed, calls, start, vector))

    def record(self, which: Positions, actions: Array, checks: Array | float) -> None:
        """The steps that these envs are about to take, and the fingerprints of the observations that they answer."""
        at: Any
        if which is ALL and self._aligned:
            at = self._counts.item(0) % self._capacity
            self._counts += self._ones
        else:
            if which is ALL:
                which = np.arange(len(self._counts))
            counts = self._counts.item(which.start) if isinstance(which, slice) else self._counts[which]
            at, self._aligned = (counts % self._capacity, which), False
            self._counts[which] = counts + 1
        self._actions[at], self._checks[at] = actions, checks

    def align(self) -> None:
        """Pad the rings of envs that have taken fewer steps, so that `record` of them all is quick again."""
        if not self._aligned:
            most = int(self._counts.max())
            for position in np.flatnonzero(self._counts < most).tolist():
                missing = np.arange(max(self._counts[position], most - self._capacity), most)
                self._checks[missing % self._capacity, position] = np.nan
            self._counts[:], self._aligned = most, True

    def entries(self, index: int) -> int:
        """How many the env has had since it was built."""
        return int(self._counts[index - self.envs.start]) - self._lives[index].start

    def activate(self, index: int) -> None:
        """Name the vector that is being called, since the heartbeat can name only a single env."""
        self._header[_ACTIVE] = index

    def note(self, index: int, event: Reset | Mark | EnvCall) -> None:
        life = self._lives[index]
        if isinstance(event, Mark):
            life.events = [each for each in life.events if not isinstance(each[1], Mark)]
        life.events.append((int(self._counts[index - self.envs.start]), event))
        if len(life.events) > _MOST_EVENTS:
            _drop_oldest(life)
        self._write(life)

    def mark(self, index: int, env: Any, *, always: bool = False) -> None:
        """`env` is the innermost one, which is about to be reset with no seed."""
        count, now = self._counts.item(index - self.envs.start), time.monotonic()
        if always or now - self._marked_at > _MARK_EVERY_S or count - self._marked[index] > self._capacity // 2:
            self._marked[index], self._marked_at = count, now
            # The process-wide generators are this env's only if it is alone here.
            found = _generators(env, with_globals=len(self.envs) == 1)
            self.note(index, Mark({name: _state_of(generator) for name, generator in found}))

    def recording(self, index: int | None, known_calls: Iterable[EnvCall] = ()) -> bytes | None:
        """That env's `Recording`, pickled. None stands for the vector that was called last.

        Another process finds no large arguments of calls here, and has to know them.
        """
        index = self._header[_ACTIVE] if index is None else index
        if index not in self.envs:
            return None
        if index in self._lives:
            return pickle.dumps(self._extract(self._lives[index]))
        position, known = index - self.envs.start, {call.number: call for call in known_calls}
        if not (length := int(self._lengths[position])):
            return None
        life: Life = pickle.loads(self._notes[position, :length].tobytes())
        try:
            return pickle.dumps(
                self._extract(life.with_calls(lambda call: call if call.arguments else known[call.number]))
            )
        except KeyError:
            return None

    def _extract(self, life: Life) -> Recording:
        part = self._positions(life.envs)
        end = int(self._counts[part.start])
        first = max(life.start, end - self._capacity)
        rows = np.arange(first, end) % self._capacity
        return Recording(life, first, self._actions[rows, part], self._checks[rows, part], self._decode)

    def _write(self, life: Life) -> None:
        self._lives[life.envs.start] = life
        position, room = life.envs.start - self.envs.start, self._notes.shape[1]
        while len(data := pickle.dumps(life.with_calls(_without_large_arguments))) > room and _drop_oldest(life):
            pass
        self._lengths[position] = 0
        if len(data) <= room:
            self._notes[position, : len(data)] = np.frombuffer(data, np.uint8)
            self._lengths[position] = len(data)

    def _positions(self, envs: range) -> slice:
        return slice(envs.start - self.envs.start, envs.stop - self.envs.start)

    def _lay_out(self) -> None:
        first, count = self._header[_FIRST], self._header[_COUNT]
        width, dtype, self._decode = pickle.loads(self._memory[32 : 32 + self._header[_FORMAT_BYTES]])
        self.envs, offset = range(first, first + count), _HEADER_BYTES

        def carve(shape: tuple[int, ...], kind: str) -> Array:
            nonlocal offset
            array: Array = np.frombuffer(self._memory, kind, int(np.prod(shape)), offset).reshape(shape)
            offset += -(-array.nbytes // 8) * 8
            return array

        self._counts, self._lengths = carve((count,), "int64"), carve((count,), "int64")
        self._notes = carve((count, min(_NOTES_BYTES // count, _MOST_NOTES_BYTES)), "uint8")
        entry_bytes = count * (4 + width * np.dtype(dtype).itemsize)
        self._capacity = (len(self._memory) - offset - 16) // entry_bytes
        if self._capacity:
            self._checks = carve((self._capacity, count), "float32")
            self._actions = carve((self._capacity, count, width), dtype)
        else:  # not even one step fits, so none is kept where the supervisor could find it
            self._capacity, self._checks = 1, np.zeros((1, count), "float32")
            self._actions = np.zeros((1, count, width), dtype)
        self._ones, self._aligned = np.ones(count, np.int64), False


def restore_generators(env: Any, mark: Mark) -> None:
    for name, generator in _generators(env, with_globals=True):
        if (state := mark.generators.get(name)) is None:
            continue
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            (getattr(generator, "setstate", None) or generator.set_state)(state)


def _generators(env: Any, *, with_globals: bool) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(env, "__dict__", {}).items():
        if isinstance(value, np.random.Generator | np.random.RandomState) or type(value) is random.Random:
            yield name, value
    if with_globals:
        yield from zip(_GLOBALS, (random, np.random), strict=True)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "getstate", None) or generator.get_state)()


def _without_large_arguments(call: EnvCall) -> EnvCall:
    return replace(call, arguments=b"") if len(call.arguments) > _MOST_ARGUMENT_BYTES else call


def _fixes_episode(event: Reset | Mark | EnvCall) -> bool:
    return isinstance(event, Mark) or (isinstance(event, Reset) and event.seed is not None)


def _drop_oldest(life: Life) -> bool:
    """Drop the events before the latest start, except for the last call of each name. False if there were none."""
    if not (start := life.last_start()):
        if not life.events:
            return False
        start = len(life.events)
    calls = [*life.calls, *(event for _, event in life.events[:start] if isinstance(event, EnvCall))]
    life.calls = tuple({call.key: call for call in calls}.values())
    life.events, life.complete = life.events[start:], False
    return True
