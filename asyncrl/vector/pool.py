"""Supervised envs that are stepped and reset by index, with each fault turned into a marked truncation."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode

from asyncrl.context import Context
from asyncrl.errors import Fault, RunFailed
from asyncrl.rollout.data import Array
from asyncrl.seeds import Seeds
from asyncrl.vector.buffers import ObservationParts
from asyncrl.vector.exchange import Exchange
from asyncrl.vector.infos import Info, Packed, unpacked
from asyncrl.vector.messages import Answer, Call, Kind, Reply, Revival, Traits
from asyncrl.vector.pickling import by_value, pack
from asyncrl.vector.records import Records

#: How often a call, or a reset with a seed of the user's, is tried on an env that does not survive it.
_TRIES = 3
_STEP: tuple[Kind, Any] = ("step", None)
_UNSENT = attrgetter("unsent")


class Results(NamedTuple):
    """`infos` and `finals` go by position in the arrays, and leave out the envs that have none."""

    obs: Any
    rewards: Array
    terminated: Array
    truncated: Array
    infos: dict[int, Info | Packed]
    #: With same-step resets: the last observation and info of each episode that ended.
    finals: dict[int, tuple[Any, Info]]


class Pool(Exchange):
    def __init__(self, context: Context, mode: AutoresetMode, records: Records) -> None:
        self.count, self._mode = context.config.env.count, mode
        self._all = list(range(self.count))
        #: The request that is out for each env, and how often it has failed.
        self._asked: dict[int, tuple[Kind, Any]] = {}
        self._all_stepping = dict.fromkeys(self._all, _STEP)
        self._tries: Counter[int] = Counter()
        #: The envs whose steps have not been collected.
        self._sent: dict[int, Any] = {}
        self._infos: dict[int, Info | Packed] = {}
        self._marks: dict[int, Info] = {}
        self._objects: dict[int, bytes] = {}
        self._finals: dict[int, tuple[Any, Info]] = {}
        self._answers: dict[int, Answer] = {}
        #: The envs that were lost and have not been reset since; of those, the ones whose next step must say so.
        self._broken: set[int] = set()
        self._cut: dict[int, str] = {}
        self._never_reset = set(self._all)
        #: What a replacement needs: the latest call of each name, and a seed that follows from the user's latest.
        self._calls: list[dict[tuple[str, str], bytes]] = [{} for _ in self._all]
        self._seeds = [context.seeds.at(self.count + index) for index in self._all]
        self._lives: Counter[int] = Counter()
        super().__init__(context, mode, records)
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        self._wait(lambda: hasattr(self, "plan"))
        self.traits: Traits = self.loads(self.plan.probe.traits)
        self._parts, self._buffers = ObservationParts(self.traits.observation_space), self._supervisor.buffers
        #: The observations that the user saw last, which are the last good ones.
        self._seen = self._parts.spaces.new_rows(self.count)
        self._ask("build", dict.fromkeys(self._all))
        self._wait(lambda: not self._asked)

    def close(self) -> None:
        super().close()
        vars(self).pop("_buffers", None)

    def reset(self, indices: list[int], seeds: Sequence[int | None], options: Sequence[Any]) -> Results:
        """Reset these envs, dropping any steps of theirs that were not collected. The results are of all envs."""
        requests = {index: by_value((_whole(seeds[index]), options[index])) for index in indices}
        self._settle_down()
        for index in indices:
            for records in (self._sent, self._infos, self._marks, self._finals, self._cut):
                records.pop(index, None)
            if (seed := _whole(seeds[index])) is not None:
                self._seeds[index], self._lives[index] = Seeds(seed), 0
            elif index in self._broken:
                requests[index] = by_value((self._next_seed(index), options[index]))
            self._set_outcome(index, truncated=False)
        self._ask("reset", requests)
        self._wait(lambda: not self._asked)
        self._never_reset.difference_update(indices)
        for seen, rows in zip(self._seen, self._buffers.obs, strict=True):
            seen[indices] = rows[indices]
        infos = {index: unpacked(self._infos.pop(index, {})) | self._marks.pop(index, {}) for index in indices}
        return self._results(self._all, slice(None), infos, {})

    def send(self, actions: Any, indices: list[int] | None = None) -> None:
        """Start a step of these envs, or of all. `actions` is an array or a list, with an entry for each."""
        chosen = self._all if indices is None else indices
        if len(actions) != len(chosen):
            raise ValueError(f"There are {len(actions)} actions for {len(chosen)} envs.")
        self._enter()
        if self._sent or self._asked or self._never_reset or self._mode is AutoresetMode.DISABLED:
            self._refuse_misuse(chosen)
        if indices is None and not self._broken:
            for number, (rows, count) in enumerate(self._groups):
                self._send_steps(number, None, actions[rows], count)
            self._asked, self._sent = self._all_stepping.copy(), self._all_stepping.copy()
        else:
            self._sent.update(dict.fromkeys(chosen))
            self._send_some(actions, chosen)
        self._wait(self._is_flushed)

    def collect(self, fewest: int | None = None) -> tuple[list[int], Results]:
        """Wait for all the steps that were sent, or for at least `fewest`. Return those that are ready."""
        self._enter()
        if not self._sent:
            self._torn = False
            raise NoAsyncCallError("No env is taking a step. Call send() first.", "send")
        self._supervisor.lockstep = fewest is None
        if fewest is None:
            self._take_prompt_replies()
            self._wait(lambda: not self._asked)
        else:
            self._poll(0)
            self._wait(lambda: not self._asked or len(self._sent.keys() - self._asked.keys()) >= fewest)
        self._torn = True
        ready = self._all if len(self._sent) == self.count and not self._asked else None
        ready = ready or sorted(self._sent.keys() - self._asked.keys())
        results = self._take(ready)
        self._torn = False
        return ready, results

    def call(self, calls: dict[int, Call], *, remember: bool = True) -> list[Any]:
        """Make a call on each of these envs, and return the values or raise the first error."""
        pickled = {key: by_value(call) for key, call in {id(call): call for call in calls.values()}.items()}
        self._settle_down()
        self._ask("call", {index: pickled[id(call)] for index, call in calls.items()})
        self._wait(lambda: not self._asked)
        answers = {index: self._answers.pop(index) for index in calls}
        for index, call in calls.items():
            if remember and answers[index].changes_env:
                self._calls[index].pop((call.action, call.name), None)
                self._calls[index][call.action, call.name] = pickled[id(call)]
        for answer in answers.values():
            if answer.error:
                raise answer.error
        return [answer.value for answer in answers.values()]

    def _settle_down(self) -> None:
        """Let the requests that are out end. Their results are kept."""
        self._enter()
        self._supervisor.lockstep = True
        self._poll(0)
        self._wait(lambda: not self._asked)
        self._torn = True

    def _is_flushed(self) -> bool:
        return not any(map(_UNSENT, self._lines.values()))

    def _refuse_misuse(self, indices: list[int]) -> None:
        self._torn = False
        if busy := [index for index in indices if index in self._sent or index in self._asked]:
            message = f"Envs {busy} have not finished their last call. Collect it with recv(), or call reset()."
            raise AlreadyPendingCallError(message, "step")
        if waiting := [index for index in indices if index in self._never_reset]:
            raise ResetNeeded(f"Envs {waiting} have not been reset. Call reset() first.")
        if self._mode is AutoresetMode.DISABLED and (ended := [i for i in indices if self._has_ended(i)]):
            raise ResetNeeded(f"The episodes of envs {ended} have ended. Call reset(options={{'reset_mask': ...}}).")
        self._torn = True

    def _send_steps(self, number: int, envs: list[int] | None, actions: Any, count: int) -> None:
        """None stands for all the worker's envs."""
        packed = pack(actions)
        request: Any = ("step", envs, packed, {})
        self._send(number, pickle.dumps(request) if type(packed) is tuple else by_value(request), count)

    def _send_some(self, actions: Any, indices: list[int]) -> None:
        positions: defaultdict[int, list[int]] = defaultdict(list)
        for position, index in enumerate(indices):
            if index in self._cut:
                self._truncate(index, self._cut.pop(index))
            elif index in self._broken:
                self._set_outcome(index, truncated=False)
                self._restart(index)
            else:
                self._asked[index] = _STEP
                positions[self._worker_of[index]].append(position)
        for number, chosen in positions.items():
            theirs = actions[chosen] if isinstance(actions, np.ndarray) else [actions[at] for at in chosen]
            self._send_steps(number, [indices[at] for at in chosen], theirs, len(chosen))

    def _ask(self, kind: Kind, arguments: dict[int, Any]) -> None:
        """Send any request but a step."""
        by_worker: defaultdict[int, list[int]] = defaultdict(list)
        for index, argument in arguments.items():
            self._asked[index] = kind, argument
            by_worker[self._worker_of[index]].append(index)
        for number, envs in by_worker.items():
            revivals = {index: self._revival(index) for index in envs if index in self._broken}
            self._send(number, pickle.dumps((kind, envs, [arguments[index] for index in envs], revivals)), len(envs))

    def _revival(self, index: int) -> Revival:
        return Revival([*self._calls[index].values()], None if index in self._never_reset else self._next_seed(index))

    def _next_seed(self, index: int) -> int:
        return int(self._seeds[index].at(self._lives[index]))

    def _restart(self, index: int, options: Any = None) -> None:
        self._ask("reset", {index: by_value((self._next_seed(index), options))})

    def _on_reply(self, reply: Reply) -> None:
        self._infos.update(reply.infos)
        self._objects.update(reply.objects)
        for index, final in reply.finals.items():
            self._finals[index] = self.loads(final)
        for index, answer in reply.answers.items():
            self._answers[index] = self.loads(answer)
        asked = self._asked
        if self._broken:
            self._broken.difference_update(index for index in reply.done if asked[index][0] == "reset")
            for index in reply.done:
                self._tries.pop(index, None)
        for index in reply.done:
            del asked[index]

    def _on_lost(self, index: int, report: str) -> None:
        kind, argument = self._asked.pop(index, (None, b""))
        was_playing = index not in self._broken and index not in self._never_reset
        self._broken.add(index)
        self._lives[index] += 1
        self._tries[index] += kind is not None
        if kind == "step" and index not in self._finals:
            self._truncate(index, report)
        elif kind == "step" or kind == "reset":
            seed, options = pickle.loads(argument) if argument else (None, None)
            self._marks.setdefault(index, {})["reset_fault"] = report
            self._retry_reset(index, seed, options)
        else:
            if was_playing and not self._has_ended(index):
                self._cut[index] = report
            if kind == "call" and self._tries[index] >= _TRIES and not pickle.loads(argument).vital:
                self._tries.pop(index)
                action = f"lost its env {_TRIES} times running"
                self._answers[index] = Answer(error=RunFailed(Fault("crash", action, report, who="the call")))
            elif kind:
                self._ask(kind, {index: argument})

    def _retry_reset(self, index: int, seed: int | None, options: Any) -> None:
        """The user's seed is kept, unless it seems to be what the env cannot bear."""
        if seed is None or Seeds(seed) != self._seeds[index]:
            self._restart(index, options)
        elif self._tries[index] < _TRIES:
            self._ask("reset", {index: by_value((seed, options))})
        else:
            self._marks[index]["replaced_seed"] = seed
            self._restart(index, options)

    def _truncate(self, index: int, report: str) -> None:
        """End the env's step as a fault does: with its last good observation, no reward, and the report."""
        for seen, rows in zip(self._seen, self._buffers.obs, strict=True):
            rows[index] = seen[index]
        self._set_outcome(index, truncated=True)
        self._marks[index] = {"fault": report}
        if self._mode is AutoresetMode.SAME_STEP:
            objects = self.loads(self._objects[index]) if self._parts.object_paths else []
            last = self._parts.assemble([seen[index].copy() for seen in self._seen] + objects)
            self._finals[index] = last, {"fault": report}
            self._restart(index)

    def _set_outcome(self, index: int, *, truncated: bool) -> None:
        self._buffers.rewards[index] = 0.0
        self._buffers.terminated[index] = False
        self._buffers.truncated[index] = truncated

    def _has_ended(self, index: int) -> bool:
        ended = self._buffers.terminated[index] or self._buffers.truncated[index]
        return bool(ended) and self._mode is not AutoresetMode.SAME_STEP

    def _take(self, ready: list[int]) -> Results:
        for index in self._marks.keys() & ready if self._marks else ():
            self._infos[index] = unpacked(self._infos.get(index, {})) | self._marks.pop(index)
        rows: slice | list[int]
        if ready is self._all:
            rows, infos, finals = slice(None), self._infos, self._finals
            self._sent, self._infos, self._finals = {}, {}, {}
        else:
            rows, infos, finals = ready, _pop(self._infos, ready), _pop(self._finals, ready)
            _pop(self._sent, ready)
        for seen, shared in zip(self._seen, self._buffers.obs, strict=True):
            seen[rows] = shared[rows]
        return self._results(ready, rows, infos, finals)

    def _results(self, indices: list[int], rows: slice | list[int], infos: Any, finals: Any) -> Results:
        values: list[Any] = [seen[rows].copy() for seen in self._seen]
        if paths := self._parts.object_paths:
            each = [self.loads(self._objects[i]) if i in self._objects else [None] * len(paths) for i in indices]
            values += zip(*each, strict=True)
        buffers = self._buffers
        outcome = buffers.rewards[rows].copy(), buffers.terminated[rows].copy(), buffers.truncated[rows].copy()
        return Results(self._parts.assemble(values), *outcome, infos, finals)


def _pop(by_index: dict[int, Any], indices: Iterable[int]) -> dict[int, Any]:
    """Take these envs' entries, and give them by position."""
    return {position: by_index.pop(index) for position, index in enumerate(indices) if index in by_index}


def _whole(seed: int | None) -> int | None:
    """Gymnasium refuses any other seed, which would then look like a fault of the env's."""
    if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
        raise ValueError(f"The seed is {seed!r}, expected a whole number from 0 up, or None.")
    return None if seed is None else int(seed)
