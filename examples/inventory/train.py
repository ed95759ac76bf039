"""Learn to stock a shop on a curriculum, export the best policy, then adapt it to a slower supplier.

python examples/inventory/train.py
"""

from pathlib import Path

from compare import compare
from store import ORDER_SIZES, UPLIFTS, Store

import asyncrl

RUNS = Path("runs/inventory")
HARDEST = len(UPLIFTS) - 1
SETTINGS = {
    "algo": {"gamma": 0.95, "gae_lambda": 0.8, "epochs": 4, "lr": 3e-3},
    "model": {"critic_only": ["coming_demand"]},
    "log": {"info_keys": ["fill_rate"], "info_sums": ["cost.holding", "cost.lost_sales", "cost.delivery"]},
    "eval": {
        "every_steps": 50_000,
        "episodes": 40,
        "env": {"kwargs": {"split": "validation", "level": HARDEST}, "count": 2},
    },
    "seed": 1,
}


class Curriculum:
    """Raises the level when most of the last 100 episodes, all played at this level, have succeeded."""

    level = raised_at = 0

    async def __call__(self, event, run):
        if event["event"] != "update" or self.level == HARDEST:
            return
        if event["episodes"] >= self.raised_at + 200 and event["info/is_success"] >= 0.7:
            self.level, self.raised_at = self.level + 1, event["episodes"]
            await run.call("set_level", self.level)
            print(f"Level {self.level} from step {event['steps']:,}.")


first, slower = RUNS / "first", RUNS / "slower"
asyncrl.train(Store, dir=first, total_steps=300_000, on_event=Curriculum(), **SETTINGS)
asyncrl.export(first, RUNS / "first.onnx", best=True)
compare(RUNS / "first.onnx", lead_days=2)

# The supplier now takes three days.
changed = {"kwargs": {"level": HARDEST, "lead_days": 3}}
before = asyncrl.evaluate(first, best=True, env=changed)
start = first / "checkpoints/best.ckpt"
asyncrl.train(Store, dir=slower, env=changed, init_from=start, total_steps=150_000, **SETTINGS)
after = asyncrl.evaluate(slower, best=True)
print(f"Fine-tuning took the cost from {-before['return_mean']:.0f} to {-after['return_mean']:.0f}.")
print("Of that:", ", ".join(f"{name} {cost:.0f}" for name, cost in after["info_sum"].items()))
asyncrl.export(slower, RUNS / "slower.onnx", best=True)
compare(RUNS / "slower.onnx", lead_days=3)

# Ask the policy about a first morning, and about the same morning with other amounts of stock.
policy, store = asyncrl.load_policy(slower, best=True), Store("test", HARDEST, lead_days=3)
morning, _ = store.reset(seed=0)
mask = store.action_masks()
print(f"It expects a discounted cost of {-policy.value(morning):.0f}.")
print("Chances of each order size:", policy.probabilities(morning, mask).round(2))
stocks = [0, 20, 40]
actions = policy.act_batch([{**morning, "stock": [stock]} for stock in stocks], [mask] * len(stocks))
print(f"With a stock of {stocks} it orders {ORDER_SIZES[actions].tolist()}.")
