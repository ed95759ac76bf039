"""Trade one asset, with its prices read from PostgreSQL at every step. Needs `pip install 'psycopg[binary]'`.

export PRICES_DSN='host=127.0.0.1 dbname=mine user=me'
python examples/trading/fill.py
asyncrl run examples/trading/config.yaml
"""

from typing import Any

import gymnasium
import numpy as np
import psycopg

QUERY = "SELECT price FROM prices WHERE day BETWEEN %s AND %s ORDER BY day"
WINDOW = 4


class Market(gymnasium.Env):
    """Sees its position and the last daily moves, and goes short, flat or long. Moves and rewards are in percent."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1 + WINDOW,), np.float32)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def __init__(self, dsn: str, days: int = 32, fee: float = 0.02) -> None:
        self.days, self.fee = days, fee
        # The constructor runs in the worker, so no connection is shared between processes.
        # Without autocommit, the first query would open a transaction that holds its lock on the table for good.
        self.connection = psycopg.connect(dsn, autocommit=True)
        (self.last_day,) = self.connection.execute("SELECT max(day) FROM prices").fetchone()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[list[float], dict[str, Any]]:
        super().reset(seed=seed)
        self.day = int(self.np_random.integers(WINDOW, self.last_day - self.days))
        self.end, self.position = self.day + self.days, 0
        return [self.position, *self.moves()], {}

    def step(self, action: int) -> tuple[list[float], float, bool, bool, dict[str, Any]]:
        cost = self.fee * abs(action - self.position)
        self.day, self.position = self.day + 1, action
        moves = self.moves()
        return [self.position, *moves], self.position * moves[-1] - cost, False, self.day == self.end, {}

    def moves(self) -> np.ndarray:
        rows = self.connection.execute(QUERY, (self.day - WINDOW, self.day)).fetchall()
        return 100 * np.diff(np.log([price for (price,) in rows]))

    def close(self) -> None:
        self.connection.close()
