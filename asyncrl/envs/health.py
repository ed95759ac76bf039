"""Whether faults are bad luck, an outage or a bug. Decisions only: the caller has the clock."""

import random
from dataclasses import dataclass, replace

import numpy as np

from asyncrl.errors import Fault, Phase
from asyncrl.process.timing import GiveUp
from asyncrl.rollout.data import Array

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 30.0
#: An env that has never worked gets at least so many tries, and more while they are quick.
_FEWEST_TRIES, _MOST_TRIES, _TRYING_S = 3, 8, 3.0
#: The time for one that is slow to fail its launch, when another env has started.
_TRYING_TO_LAUNCH_S = 20.0
_SAME_STEP_TIMES = 3
#: Errors that come from a mistake in code, and not from a simulator that misbehaves.
_MISTAKES = (
    "AssertionError", "AttributeError", "IndexError", "KeyError", "NameError", "NotImplementedError",
    "TypeError", "UnboundLocalError", "ZeroDivisionError",
)  # fmt: skip
#: An env is down once it has failed twice with no step between, and that long ago.
_DOWN_AFTER_S = 1.0
_JITTER = random.Random()  # the global generator is the envs', and is seeded


def pause_before_retry(failures: int, longest_s: float) -> float:
    """After that many failures in a row. The jitter keeps many envs from calling a weak server at once."""
    if failures <= 2:
        return 0.0
    growing_s = _FIRST_PAUSE_S * 2.0 ** min(failures - 3, 20)
    return min(growing_s, longest_s, _LONGEST_PAUSE_S) * _JITTER.uniform(0.5, 1)


@dataclass(frozen=True)
class Outage:
    envs_down: int
    since_s: float
    cause: Fault


@dataclass(frozen=True)
class WorkerLife:
    """What a worker's process got done before it crashed or hung."""

    envs: int
    steps: int
    episodes: int
    seconds: float
    #: An env that was lost in its call twice with no step between.
    culprit: int | None = None


@dataclass
class _Failures:
    """One env's failures since its last completed step, which brought its count to `steps`."""

    steps: int
    since: float
    first: Fault
    count: int = 0
    #: Without those in which it only shared a process with the env at fault.
    own: int = 0
    first_own: Fault | None = None


class EnvHealth:
    """Judges the faults of one machine's envs by what the envs get done between them.

    `steps` and `episodes` count what each env index has completed. Their owner keeps them up to date.
    """

    def __init__(self, count: int) -> None:
        self.steps: Array = np.zeros(count, np.int64)
        self.episodes: Array = np.zeros(count, np.int64)
        self._failures: dict[int, _Failures] = {}
        #: By env or vector: the fault that last cut its episode, and how many times running it did so at that step.
        self._last_cut: dict[int | range, tuple[Fault, int]] = {}
        self._furthest_step = 0
        self._episodes_cut = 0
        self._first_cuts: dict[tuple[str, ...], Fault] = {}
        self._warned = False
        #: Set by the owner once an env has been built and reset.
        self.any_started = False

    def record(self, now: float, fault: Fault, envs: range, steps: int | None = None) -> GiveUp | None:
        """Note a fault that stopped `envs`, and say whether it shows a bug. `steps` is their count at the time."""
        self._episodes_cut += fault.episodes_cut
        blamed = envs if fault.env is None else [fault.env]
        for env in envs:
            done = int(self.steps[env]) if steps is None or env != envs.start else steps
            failures = self._failures.get(env)
            if failures is None or failures.steps != done:
                failures = self._failures[env] = _Failures(done, now, fault)
            failures.count += 1
            if (failures.first.kind, fault.kind) == ("crash", "exception"):  # the error says why it stays down
                failures.first = fault
            if env in blamed:
                failures.own += 1
                failures.first_own = failures.first_own or fault
        return (
            self._never_worked(now, self._failures[blamed[0]], fault)
            or self._same_step_again(fault, envs if fault.env is None else fault.env)
            or self._same_mistake_again(fault)
        )

    def keeps_failing(self, env: int) -> bool:
        """Whether an env that used to work has been at fault twice since its last step."""
        failures = self._unrecovered(env)
        return failures is not None and failures.steps > 0 and failures.own > 1

    def failures_in_a_row(self, envs: range) -> int:
        """Of the one among `envs` that has the fewest."""
        return min(failures.count if (failures := self._unrecovered(env)) else 0 for env in envs)

    def is_down(self, now: float, env: int) -> bool:
        failures = self._unrecovered(env)
        return (
            failures is not None and failures.steps > 0 and failures.count > 1 and now - failures.since >= _DOWN_AFTER_S
        )

    def outage(self, now: float) -> Outage | None:
        self._failures = {env: failures for env, failures in self._failures.items() if self._unrecovered(env)}
        down = [failures for env, failures in self._failures.items() if self.is_down(now, env)]
        if not down:
            return None
        earliest = min(down, key=lambda failures: failures.since)
        return Outage(len(down), now - earliest.since, earliest.first)

    def take_warning(self, latest: Fault) -> Fault | None:
        """Once, when faults end more episodes than the envs do. A single outage is not enough for that."""
        if self._warned or not self._many_are_cut:
            return None
        if self._episodes_cut <= (finished := int(self.episodes.sum())):
            return None
        self._warned = True
        detail = f"faults have cut {self._episodes_cut:,} episodes short, and {finished:,} have finished"
        advice = (
            "Their steps are learned from, but the policy seldom sees how an episode ends, and the reported returns "
            f"are those of the episodes that were spared. The latest fault: {latest.message}"
        )
        return Fault("exception", "loses most of its episodes", detail, advice=advice)

    @property
    def _many_are_cut(self) -> bool:
        return self._episodes_cut >= 20 + 3 * len(self.steps)

    def _unrecovered(self, env: int) -> _Failures | None:
        failures = self._failures.get(env)
        return failures if failures and failures.steps == self.steps[env] else None

    def _never_worked(self, now: float, failures: _Failures, latest: Fault) -> GiveUp | None:
        launching = self.any_started and latest.kind == "exception" and latest.phase in (Phase.BUILD, Phase.RESET)
        trying_s = _TRYING_TO_LAUNCH_S if launching else _TRYING_S
        tried_enough = failures.own >= _MOST_TRIES or now - failures.since >= trying_s
        if failures.steps == 0 and failures.first_own and failures.own >= _FEWEST_TRIES and tried_enough:
            return GiveUp(failures.first_own, f"it failed {failures.own} times in a row and has never taken a step")
        return None

    def _same_step_again(self, fault: Fault, env: int | range) -> GiveUp | None:
        # A first step that fails is a failure to start. If any episode got past this step, the step is not the cause.
        if fault.step is None or fault.step == 1 or self.episodes.any():
            return None
        self._furthest_step = max(self._furthest_step, fault.step)
        first, times = self._last_cut.get(env, (fault, 0))
        if (first.step, first.signature) != (fault.step, fault.signature):
            first, times = fault, 0
        self._last_cut[env] = first, times + 1
        if times + 1 < _SAME_STEP_TIMES or fault.step < self._furthest_step:
            return None
        reason = (
            f"it failed at step {fault.step:,} of its episode {times + 1} times in a row, and no episode has finished"
        )
        return GiveUp(replace(first, episodes_cut=0), reason)

    def _same_mistake_again(self, fault: Fault) -> GiveUp | None:
        """Such as a KeyError on each episode's last step, which comes at no fixed time."""
        if not fault.episodes_cut or len(self._first_cuts) > 1 or self.episodes.any():
            return None
        first = self._first_cuts.setdefault(fault.signature, fault)
        if len(self._first_cuts) > 1 or not self._many_are_cut or first.detail.partition(":")[0] not in _MISTAKES:
            return None
        reason = f"this one error has cut {self._episodes_cut:,} episodes, and none has finished"
        return GiveUp(replace(first, episodes_cut=0), reason)
