"""What a process does when one of its envs fails: report it, and decide when and where to build it again."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from asyncrl.envs.health import pause_before_retry
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.messages import EnvFailed
from asyncrl.errors import ConfigError, Fault, NeedsFreshProcess, Phase
from asyncrl.process.heartbeat import Interrupted
from asyncrl.process.serve import fault_from

#: What passes through the handlers that catch whatever an env raises, SystemExit included.
NOT_AN_ENVS_FAULT = (Interrupted, NeedsFreshProcess, ConfigError, GeneratorExit)
_TRIES_IN_PLACE = 3
_TICK_S = 0.05
#: After a failed rebuild, the envs that work get this many times as long as it took.
_WORK_PER_FAILED_TRY = 5


@dataclass
class _Streak:
    """One env's failures since its last completed step, which brought its count to `steps`."""

    envs: range
    steps: int
    count: int = 0


class Recovery:
    """Envs are named by a range of indices: one env, or those of one vector. `count` is all that the process holds."""

    def __init__(
        self, local: LocalEnvs, count: int, longest_pause_s: float, notify: Callable[[EnvFailed], None]
    ) -> None:
        self._local, self._count, self._longest_pause_s, self._notify = local, count, longest_pause_s, notify
        self._failures: dict[int, _Streak] = {}
        self._any_worked = False
        self._resting_until = 0.0
        #: The envs that are down, with the time at which each is to be built again.
        self.down: dict[range, float] = {}

    def describe(self, error: BaseException) -> Fault:
        """An error in the call that the heartbeat shows. One that is not the env's is raised again."""
        if isinstance(error, NOT_AN_ENVS_FAULT):
            raise error
        return fault_from(error, self._local.heartbeat.read())

    def report(self, envs: range, fault: Fault, steps: int) -> None:
        """Tell the supervisor. `steps` is as in `EnvFailed`."""
        # When one env of a vector fails in its reset, the others are in mid-episode.
        in_episode = fault.phase in (Phase.STEP, Phase.GOAL) or (len(envs) > 1 and envs not in self.down)
        fault = replace(fault, episodes_cut=len(envs) * in_episode, journal=self._local.journal.recording(envs.start))
        self._notify(EnvFailed(fault, envs, steps))
        failures = self._failures.get(envs.start)
        if failures is None or (failures.envs, failures.steps) != (envs, steps):
            failures = self._failures[envs.start] = _Streak(envs, steps)
        failures.count += 1
        self._any_worked |= steps > 0

    def discard(self, envs: range, error: BaseException) -> None:
        """Close the reported env, and have it built again."""
        self._local.discard(envs.start)
        self.schedule(envs, error)

    def schedule(self, envs: range, error: BaseException) -> float:
        """Return the pause before the reported env is built again, or raise NeedsFreshProcess."""
        failures = self._failures[envs.start]
        pause_s = pause_before_retry(failures.count, self._longest_pause_s)
        self.down[envs] = time.monotonic() + pause_s
        # A fresh process is free of whatever this one has cached or leaked, and with every env down it loses nothing.
        tries = _TRIES_IN_PLACE if self._any_worked else 1
        if self._all_are_down and all(self._in_a_row(each) >= tries for each in self.down):
            raise NeedsFreshProcess
        if (
            failures.steps
            and failures.count > _TRIES_IN_PLACE
            and not isinstance(error, ConnectionError | TimeoutError)
        ):
            raise NeedsFreshProcess(f"env {envs.start} worked in this process and cannot be built in it again")
        return pause_s

    def rebuild_due(self, build: Callable[[range], None], steps: Callable[[range], int]) -> None:
        """Try `build` once on each env whose pause is over."""
        now = time.monotonic()
        for envs in sorted((envs for envs in self.down if self._due(envs) <= now), key=self.down.__getitem__):
            if (started := time.monotonic()) < self._due(envs):
                continue
            self._local.heartbeat.proceed(Phase.BUILD)
            if self._in_a_row(envs) > 1:
                gc.collect()  # an env that was only half built may hold a port until it is collected
            try:
                build(envs)
            except BaseException as error:
                self.report(envs, self.describe(error), steps(envs))
                self.discard(envs, error)
                if steps(envs) and not self._all_are_down:
                    self._resting_until = (ended := time.monotonic()) + _WORK_PER_FAILED_TRY * (ended - started)
            else:
                del self.down[envs]

    def wait(self) -> None:
        """Sleep for a moment, but not past the next rebuild."""
        self._local.heartbeat.proceed(Phase.LOOP)
        time.sleep(min(_TICK_S, max(0.0, min(map(self._due, self.down)) - time.monotonic())))

    @property
    def _all_are_down(self) -> bool:
        return sum(map(len, self.down)) == self._count

    def _due(self, envs: range) -> float:
        """A try holds up the whole process, so envs that keep failing must leave time for the others."""
        rests = self._resting_until > self.down[envs] and self._in_a_row(envs) > 1 and not self._all_are_down
        return self._resting_until if rests else self.down[envs]

    def _in_a_row(self, envs: range) -> int:
        failures = self._failures.get(envs.start)
        return failures.count if failures else 0
