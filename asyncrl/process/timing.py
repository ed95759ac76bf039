"""When a child has taken too long, and whether it gets another chance. Decisions only: the caller has the clock."""

from collections import deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from asyncrl.errors import Fault

MOST_IN_A_ROW = 3
LONGEST_TICK_S = 0.5


class Deadline(NamedTuple):
    seconds: float
    setting: str | None

    @property
    def warn_s(self) -> float:
        return min(self.seconds / 2, 20.0)

    def nearing(self) -> tuple[str, str]:
        """The action and the advice of a warning."""
        limit = f"{self.seconds:g} s" + (f" ({self.setting})" if self.setting else "")
        return f"has spent over {self.warn_s:g} s", f"It will be ended at {limit}."

    def missed(self) -> tuple[str, str]:
        """The action and the advice of a timeout."""
        return (
            f"timed out after {self.seconds:g} s",
            f"If this is normal, raise {self.setting}." if self.setting else "",
        )


class StillTimer:
    """How long a sampled value has stayed the same, while the sampler itself was running."""

    def __init__(self) -> None:
        self._value: object = None
        self._sampled_at = 0.0
        self.still_s = 0.0

    def sample(self, now: float, value: object) -> float:
        """`None` means that nothing is expected to move."""
        if value is None or value != self._value:
            self.still_s = 0.0
        else:
            # A long gap between samples is a suspended machine or a blocked loop, and not the child's doing.
            self.still_s += min(now - self._sampled_at, LONGEST_TICK_S)
        self._value, self._sampled_at = value, now
        return self.still_s


@dataclass(frozen=True)
class Restart:
    after_s: float


@dataclass(frozen=True)
class GiveUp:
    first_cause: Fault
    reason: str

    def conclude(self, last: Fault, who: str) -> Fault:
        """The first cause, with how things ended. Later faults are usually its consequences."""
        outcome = f"The run gave up on {who} because {self.reason}."
        if last.signature != self.first_cause.signature:
            outcome += f" The last time: {replace(last, who=who).message}"
        return replace(self.first_cause, outcome=outcome)


class ModelRestarts:
    """Allows `most` restarts within any `window_s`, and never a third fault in a row with no work between."""

    def __init__(self, most: float, window_s: float, backoff_s: float, section: str) -> None:
        self.most, self._window_s, self._backoff_s, self._section = most, window_s, backoff_s, section
        self._recent: deque[tuple[float, Fault]] = deque()
        self._in_a_row: list[Fault] = []
        self._ever_worked = False

    def worked(self) -> None:
        self._in_a_row.clear()
        self._ever_worked = True

    def renew(self) -> None:
        """Forget the restarts so far, because the run has made lasting progress since."""
        self._recent.clear()

    def record(self, now: float, fault: Fault) -> Restart | GiveUp:
        self._in_a_row.append(fault)
        # Recycling a leaky worker is routine, however often it is needed.
        if fault.kind != "memory":
            self._recent.append((now, fault))
        while self._recent and now - self._recent[0][0] > self._window_s:
            self._recent.popleft()
        if len(self._in_a_row) >= MOST_IN_A_ROW:
            return GiveUp(self._in_a_row[0], f"it failed {MOST_IN_A_ROW} times in a row with no work done between")
        if len(self._recent) > self.most:
            return GiveUp(self._recent[0][1], f"its restarts are used up ({self._section}.max_restarts is {self.most})")
        if len(self._in_a_row) == 1:
            return Restart(0.05)
        # Before the last try, give a server that used to answer time to come back.
        return Restart(self._backoff_s if self._ever_worked else min(self._backoff_s, 0.5))


class EnvRestarts:
    """`workers.max_restarts`, for one worker or env."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, Fault]] = deque()

    def record(self, now: float, fault: Fault, most: int | None, window_s: float) -> GiveUp | None:
        # Recycling a leaky worker is routine, however often it is needed.
        if most is None or fault.kind == "memory":
            return None
        self._recent.append((now, fault))
        while now - self._recent[0][0] > window_s:
            self._recent.popleft()
        if len(self._recent) <= most:
            return None
        return GiveUp(self._recent[0][1], f"its restarts are used up (workers.max_restarts is {most})")
