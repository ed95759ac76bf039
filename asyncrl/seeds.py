"""Seeds for every random stream of a run."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Seeds:
    """A tree of random streams: no two paths share one, nor do neighbouring seeds."""

    seed: int
    path: tuple[int, ...] = ()

    def at(self, *keys: int) -> Seeds:
        return Seeds(self.seed, (*self.path, *keys))

    def __int__(self) -> int:
        return int(np.random.SeedSequence(self.seed, spawn_key=self.path).generate_state(1)[0] >> 1)
