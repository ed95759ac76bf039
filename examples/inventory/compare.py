"""Serve an exported policy from ONNX, and compare it with the classic (s, S) rule. It needs neither asyncrl nor torch.

python examples/inventory/compare.py runs/inventory/slower.onnx 3
"""

import sys
from statistics import fmean

import numpy as np
import onnxruntime
from store import ORDER_SIZES, SHELF, UPLIFTS, Store


def served(file):
    session = onnxruntime.InferenceSession(file)
    names = [each.name for each in session.get_inputs()]

    def act(observation, mask):
        given = {f"observation.{key}": value for key, value in observation.items()} | {"mask": mask}
        return session.run(["action"], {name: given[name][None] for name in names})[0][0]

    return act


def reorder_rule(low, high):
    """When stock and open orders fall to `low`, order what brings them nearest to `high`."""

    def act(observation, mask):
        position = observation["stock"][0] + observation["arriving"].sum()
        return np.where(mask, abs(position + ORDER_SIZES - high), np.inf).argmin() if position <= low else 0

    return act


def mean_cost(act, split, lead_days, episodes):
    store, costs = Store(split, level=len(UPLIFTS) - 1, lead_days=lead_days), []
    for seed in range(episodes):
        (observation, _), ended, cost = store.reset(seed=seed), False, 0.0
        while not ended:
            observation, reward, _, ended, _ = store.step(act(observation, store.action_masks()))
            cost -= reward
        costs.append(cost)
    return fmean(costs)


def compare(file, lead_days):
    """The rule is tuned on the validation demand, and both are then scored on the test demand."""
    grid = [(low, high) for low in range(20, 90, 5) for high in range(low + 10, SHELF + 1, 10)]
    pair = min(grid, key=lambda pair: mean_cost(reorder_rule(*pair), "validation", lead_days, 20))
    learned, classic = (mean_cost(act, "test", lead_days, 200) for act in (served(file), reorder_rule(*pair)))
    print(f"Lead time {lead_days}: the policy costs {learned:.0f}, and the best (s, S) = {pair} costs {classic:.0f}.")


if __name__ == "__main__":
    compare(sys.argv[1], int(sys.argv[2]))
