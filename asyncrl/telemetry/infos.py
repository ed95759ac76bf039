"""Which of the `info` values of finished episodes count, and what the user should hear about the rest."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from asyncrl.errors import Fault

#: Logged without being asked for, as Gymnasium's goal envs and Stable-Baselines3 use it.
SUCCESS = "is_success"
#: What an env's process reports in place of a number. A sum that takes in NOT_A_NUMBER stays that.
ABSENT, NOT_A_NUMBER = math.nan, math.inf
#: The mean of larger values could overflow.
_LARGEST = 1e300
_HAS_NONE = "has given no"
_NAMES_SHOWN = 40


def last_step_keys(info_keys: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*info_keys, SUCCESS]))


def with_names(warning: Fault, names: Collection[str]) -> Fault:
    """If it is about a key that never appears, add the `names` that the envs' infos do have."""
    if not warning.action.startswith(_HAS_NONE) or not names:
        return warning
    more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return replace(warning, outcome=f"Last steps have had {', '.join(sorted(names)[:_NAMES_SHOWN])}{more}.")


class InfoTally:
    """An episode without a key is left out of its mean. But it has had no success, and its sum is 0.

    Each episode is a row from `InfoReader`. A key that is in none of the first `patience` episodes is warned of,
    unless its metric is among those `known` from an earlier process.
    """

    def __init__(
        self, info_keys: Sequence[str], info_sums: Sequence[str], patience: int, known: Collection[str] = ()
    ) -> None:
        self._columns = [("info", key) for key in last_step_keys(info_keys)]
        self._columns += [("info_sum", key) for key in info_sums]
        self.metrics = [f"{group}/{key}" for group, key in self._columns]
        self._patience, self._seen = patience, set(known)
        self._optional = set() if SUCCESS in info_keys else {f"info/{SUCCESS}"}
        self._episodes = 0
        self._warned: set[str] = set()
        self._warnings: list[Fault] = []

    def count(self, episodes: Sequence[Sequence[float]]) -> dict[str, list[float]]:
        """The values that these episodes add to each metric."""
        earlier, self._episodes = self._episodes, self._episodes + len(episodes)
        counted = {}
        for metric, (group, key), values in zip(self.metrics, self._columns, zip(*episodes, strict=True), strict=False):
            if metric not in self._seen and all(map(math.isnan, values)):
                if self._episodes >= self._patience and metric not in self._optional:
                    self._warn_absent(metric, group, key)
                continue
            if NOT_A_NUMBER in values:
                self._warn_not_a_number(metric, key)
            numbers = [value for value in values if abs(value) < _LARGEST]
            if not numbers and metric not in self._seen:
                continue
            if group == "info_sum" or key == SUCCESS:
                numbers = [0.0 if math.isnan(value) else value for value in values if not abs(value) >= _LARGEST]
                numbers = [0.0] * earlier * (metric not in self._seen) + numbers
            self._seen.add(metric)
            if numbers:
                counted[metric] = numbers
        return counted

    def take_warnings(self) -> list[Fault]:
        warnings, self._warnings = self._warnings, []
        return warnings

    def _warn_absent(self, metric: str, group: str, key: str) -> None:
        setting, steps = ("log.info_keys", "last step") if group == "info" else ("log.info_sums", "steps")
        advice = f"Check its spelling in {setting}. Dots reach into nested dicts, as in cost.holding."
        detail = f"it is not in the info of the {steps} of any episode so far ({self._episodes:,})"
        self._warn(f"{_HAS_NONE} {key!r} for {metric}", detail, advice)

    def _warn_not_a_number(self, metric: str, key: str) -> None:
        advice = f"Such episodes are left out of that mean. If it is a dict, name a number in it, as in {key}.NAME."
        self._warn(f"gave an unusable {key!r} for {metric}", "it is not a number, or not a finite one", advice)

    def _warn(self, action: str, detail: str, advice: str) -> None:
        if action not in self._warned:
            self._warned.add(action)
            self._warnings.append(Fault("bad_data", action, detail, who="the env", advice=advice))
