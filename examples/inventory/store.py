"""A shop that orders one product each morning, and loses the sales that it has no stock for."""

import gymnasium
import numpy as np
from gymnasium import spaces

DAYS, SHELF, LONGEST_LEAD, NOTICE = 56, 120, 3, 5
ORDER_SIZES = np.array([0, 10, 20, 30, 45, 60, 80])
WEEKDAYS = np.array([5, 5, 6, 7, 10, 15, 8])
HOLDING, LOST_SALE, DELIVERY = 0.1, 3.0, 6.0
#: By level: how much a promotion multiplies demand.
UPLIFTS = (1.0, 2.0, 3.5)
#: Each split draws on demand histories of its own.
SPLITS = ("train", "validation", "test")


class Store(gymnasium.Env):
    action_space = spaces.Discrete(len(ORDER_SIZES))
    observation_space = spaces.Dict(
        stock=spaces.Box(0, SHELF, (1,)),
        arriving=spaces.Box(0, SHELF, (LONGEST_LEAD,)),
        weekday=spaces.Discrete(7),
        promotions=spaces.Box(1, max(UPLIFTS), (NOTICE,)),
        # Only a simulator knows this, so it is for the critic alone.
        coming_demand=spaces.Box(0, np.inf, (NOTICE,)),
    )

    def __init__(self, split: str = "train", level: int = 0, lead_days: int = 2) -> None:
        self.split, self.level, self.lead_days = split, level, lead_days

    def set_level(self, level: int) -> None:
        """It takes effect with the next episode."""
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        history = np.random.default_rng([SPLITS.index(self.split), self.np_random.integers(2**31)])
        days = np.arange(DAYS + NOTICE)
        self.uplifts = np.where(history.random(len(days)) < 0.15, UPLIFTS[self.level], 1.0)
        self.demand = history.poisson(WEEKDAYS[days % 7] * self.uplifts)
        self.day, self.stock, self.sold = 0, 40, 0
        self.arriving = [0] * LONGEST_LEAD
        return self.observe(), {}

    def action_masks(self) -> np.ndarray:
        """All that is on order must fit on the shelf."""
        return self.stock + sum(self.arriving) + ORDER_SIZES <= SHELF

    def step(self, action):
        self.arriving[self.lead_days - 1] += ORDER_SIZES[action]
        demand = self.demand[self.day]
        sold = min(self.stock, demand)
        self.stock, self.sold, self.day = self.stock - sold, self.sold + sold, self.day + 1
        cost = {
            "holding": HOLDING * self.stock,
            "lost_sales": LOST_SALE * (demand - sold),
            "delivery": DELIVERY * (action > 0),
        }
        self.stock += self.arriving.pop(0)
        self.arriving.append(0)
        info = {"cost": cost}
        if self.day == DAYS:
            info["fill_rate"] = self.sold / self.demand[:DAYS].sum()
            info["is_success"] = info["fill_rate"] >= 0.95
        # The shop stays open, so the end is a truncation.
        return self.observe(), -sum(cost.values()), False, self.day == DAYS, info

    def observe(self):
        ahead = slice(self.day, self.day + NOTICE)
        return {
            "stock": np.float32([self.stock]),
            "arriving": np.float32(self.arriving),
            "weekday": np.int64(self.day % 7),
            "promotions": np.float32(self.uplifts[ahead]),
            "coming_demand": np.float32(self.demand[ahead]),
        }
