"""Finding a worker whose envs are much slower than the others'. Decisions only."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

_LEAST_SAMPLES = 40
_TIMES_SLOWER = 3


@dataclass
class _Pace:
    """Measured over stretches that end with a rollout, as steps are counted only then."""

    steps: int
    samples: int = 0
    in_envs: int = 0
    last_steps: int = 0
    last_in_envs: int = 0
    last_samples: int = 0

    def note(self, in_env: bool, steps: int) -> None:
        self.samples += 1
        self.in_envs += in_env
        if steps != self.steps and self.samples >= _LEAST_SAMPLES:
            self.last_steps, self.last_in_envs, self.last_samples = steps - self.steps, self.in_envs, self.samples
            self.steps, self.samples, self.in_envs = steps, 0, 0

    @property
    def cost(self) -> float:
        """The time in envs for each step. It grows while a stretch is overdue."""
        return max(self.last_in_envs, self.in_envs) / self.last_steps

    @property
    def is_busy(self) -> bool:
        return 2 * (self.last_in_envs + self.in_envs) > self.last_samples + self.samples


class Stragglers:
    def __init__(self) -> None:
        self._paces: dict[str, _Pace] = {}

    def sample(self, workers: Mapping[str, tuple[bool, int]]) -> None:
        """For each worker by name: whether it is in an env, and how many steps it has collected."""
        self._paces = {name: self._paces.get(name) or _Pace(steps) for name, (_, steps) in workers.items()}
        for name, (in_env, steps) in workers.items():
            self._paces[name].note(in_env, steps)

    def slowest(self) -> str | None:
        costs = {name: pace.cost for name, pace in self._paces.items() if pace.last_steps > 0}
        if len(costs) < 2:
            return None
        name = max(costs, key=costs.__getitem__)
        return name if costs.pop(name) > _TIMES_SLOWER * median(costs.values()) and self._paces[name].is_busy else None
