"""Choosing trials with Optuna, and pruning those that fall behind. Decisions only: the caller stores `trials`."""

from dataclasses import asdict
from statistics import fmean
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from asyncrl.errors import ConfigError
from asyncrl.results.record import as_json
from asyncrl.sweeps.space import Point, Range, Space

#: A run is judged at each tenth of its budget, from the third on.
STAGES, _FIRST_JUDGED = 10, 3
_GUIDED_TRIES, _RANDOM_TRIES = 5, 200


def describe(space: Space, metric: str, minimize: bool) -> dict[str, Any]:
    """What must stay the same for a search to be continued."""
    if not space.axes.keys() - {"seed"} or isinstance(space.axes.get("seed"), Range):
        raise ConfigError("A search needs a setting to vary, as in 'algo.lr=loguniform(1e-4,1e-2)'. Seeds are a list.")
    ranges = {key: asdict(axis) for key, axis in space.axes.items() if isinstance(axis, Range)}
    points = [as_json(space.stored(point)) for point in space.extremes()]
    values = {key: [*dict.fromkeys(str(point.get(key)) for point in points)] for point in points for key in point}
    lists = {key: options for key, options in values.items() if len(options) > 1 and key not in ranges}
    return {"metric": metric, "minimize": minimize, **ranges, **lists}


class Trial:
    """One choice of settings, which is run with each of the seeds in turn."""

    def __init__(self, space: Space, number: int, record: dict[str, Any], asked: optuna.Trial | None) -> None:
        self.number, self.record, self._asked = number, record, asked
        axes = space.axes
        point = {key: x if isinstance(axis := axes[key], Range) else axis[x] for key, x in record["params"].items()}
        seeds = axes.get("seed")
        self.points: list[Point] = [{**point, "seed": seed} for seed in seeds] if isinstance(seeds, list) else [point]

    def falls_behind(self, run: int, stage: int, value: float) -> bool:
        """Note a run's value at a stage. True if the trial has never been as good as the median of others is there."""
        assert self._asked is not None
        if str(step := run * STAGES + stage) in self.record["reports"]:
            return False
        self.record["reports"][str(step)] = value
        self._asked.report(value, step)
        return self._asked.should_prune()

    def conclude(self, state: str, values: list[float]) -> None:
        """`state` is complete, pruned or fail, as Optuna names them."""
        assert self._asked is not None
        self.record |= {"state": state, "value": fmean(values) if state == "complete" else None}
        self._asked.study.tell(self._asked, self.record["value"], TrialState[state.upper()])


class Search:
    """The study lives in memory, and is rebuilt from `trials` when a search is continued."""

    def __init__(self, space: Space, trials: list[dict[str, Any]], wanted: int, minimize: bool) -> None:
        self._space, self._trials, self._wanted = space, trials, wanted
        self._distributions = {key: _distribution(axis) for key, axis in space.axes.items() if key != "seed"}
        self._unfinished = [number for number, trial in enumerate(trials) if trial["state"] == "running"]
        self._guided = optuna.samplers.TPESampler(n_startup_trials=min(10, max(3, wanted // 3)), seed=len(trials))
        self._random = optuna.samplers.RandomSampler(seed=len(trials))
        pruner = optuna.pruners.MedianPruner(min(5, max(2, wanted // 4)), n_warmup_steps=_FIRST_JUDGED)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # it would announce the study on stderr
        self._study = optuna.create_study(direction="minimize" if minimize else "maximize", pruner=pruner)
        optuna.logging.set_verbosity(verbosity)
        for trial in trials:
            if trial["state"] != "running":
                self._restore(trial)

    @property
    def trials(self) -> list[Trial]:
        return [Trial(self._space, number, record, None) for number, record in enumerate(self._trials)]

    def next(self) -> Trial | None:
        """Interrupted trials come first. None once there are enough, or no new settings are left to try."""
        if self._unfinished:
            record = self._trials[number := self._unfinished.pop(0)]
            self._study.enqueue_trial(record["params"])
            asked = self._study.ask(self._distributions)
            for step, value in record["reports"].items():
                asked.report(value, int(step))
            return Trial(self._space, number, record, asked)
        if len(self._trials) >= self._wanted:
            return None
        for attempt in range(_GUIDED_TRIES + _RANDOM_TRIES):
            self._study.sampler = self._guided if attempt < _GUIDED_TRIES else self._random
            asked = self._study.ask(self._distributions)
            if all(asked.params != trial["params"] for trial in self._trials):
                self._trials.append({"params": asked.params, "state": "running", "value": None, "reports": {}})
                return Trial(self._space, len(self._trials) - 1, self._trials[-1], asked)
            self._study.tell(asked, state=TrialState.FAIL)
        return None

    def _restore(self, trial: dict[str, Any]) -> None:
        self._study.add_trial(
            optuna.trial.create_trial(
                state=TrialState[trial["state"].upper()],
                value=trial["value"],
                params=trial["params"],
                distributions=self._distributions,
                intermediate_values={int(step): value for step, value in trial["reports"].items()},
            )
        )


def _distribution(axis: list[Any] | Range) -> BaseDistribution:
    if isinstance(axis, list):  # by position, as Optuna takes no lists or mappings as choices
        return CategoricalDistribution(range(len(axis)))
    if axis.whole:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)
