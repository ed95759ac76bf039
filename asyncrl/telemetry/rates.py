"""Elapsed time and speed. Decisions only: the caller reads the clock."""

from collections import deque

_WINDOW_S = 5.0


class Clock:
    def __init__(self, now: float, earlier_s: float) -> None:
        self.started, self._earlier_s = now, earlier_s
        self._marks: deque[tuple[float, int]] = deque()
        self._steps, self._seconds = 0, 0.0

    def elapsed_s(self, now: float) -> float:
        """Over all invocations of the run."""
        return self._earlier_s + now - self.started

    def mark(self, now: float, steps: int | None) -> None:
        """Note the step count. None, or a count that went back, starts the measurement afresh."""
        marks = self._marks
        if steps is None or (marks and steps < marks[-1][1]):
            marks.clear()
        if steps is not None:
            if marks:
                self._steps, self._seconds = self._steps + steps - marks[-1][1], self._seconds + now - marks[-1][0]
            marks.append((now, steps))
            while len(marks) > 2 and now - marks[1][0] > _WINDOW_S:
                marks.popleft()

    def recent_rate(self, now: float) -> float:
        """Steps per second lately. It falls towards 0 once an update is overdue."""
        if len(self._marks) < 2:  # the first update after a pause or a restore has nothing to be measured against
            return self.mean_rate() if self._marks and now - self._marks[0][0] < _WINDOW_S else 0.0
        (first, before), (last, steps) = self._marks[0], self._marks[-1]
        usual_gap = (last - first) / (len(self._marks) - 1)
        return (steps - before) / max(last - first, now - first - usual_gap, 1e-9)

    def mean_rate(self) -> float:
        """Steps per second over this invocation's training, without start-up and pauses."""
        return self._steps / self._seconds if self._seconds else 0.0
