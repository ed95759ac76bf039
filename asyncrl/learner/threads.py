"""How many threads the learner computes with. Decisions only.

Threads wait for each other after every kernel. So when something else takes a core from one of them, all of them
together are many times slower than one alone, and only a trial shows it.
"""

from itertools import cycle

_WINDOW_S = 0.25
_LONGEST_HOLD = 64
_CLEARLY_FASTER, _SUDDENLY_SLOWER = 0.95, 1.5


class Threads:
    """Times gradient steps in windows, and now and then tries another count for one window."""

    def __init__(self, most: int) -> None:
        self.count = self._best = self._most = most
        self._best_pace = float("inf")
        self._hold = self._windows_left = 1
        self._trials = cycle(sorted({most >> halvings for halvings in range(most.bit_length())}))
        self._spent_s, self._steps = 0.0, 0

    def note(self, seconds: float) -> None:
        """One gradient step took this long. `count` may change."""
        self._spent_s, self._steps = self._spent_s + seconds, self._steps + 1
        if self._spent_s < _WINDOW_S or self._most == 1:
            return
        pace = self._spent_s / self._steps
        self._spent_s, self._steps = 0.0, 0
        if self.count != self._best:
            self._judge(pace)
            return
        if pace > _SUDDENLY_SLOWER * self._best_pace:
            self._hold = self._windows_left = 1
        self._best_pace, self._windows_left = pace, self._windows_left - 1
        while not self._windows_left and self.count == self._best:
            self.count = next(self._trials)

    def _judge(self, pace: float) -> None:
        if pace < _CLEARLY_FASTER * self._best_pace:
            self._best, self._best_pace, self._hold = self.count, pace, 1
        else:
            self.count, self._hold = self._best, min(4 * self._hold, _LONGEST_HOLD)
        self._windows_left = self._hold
