"""Driving a sweep's runs to their end, a few at a time."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asyncrl import extras
from asyncrl.config.sources import Settings
from asyncrl.config.stored import dump
from asyncrl.context import Share
from asyncrl.errors import ConfigError, RunFailed
from asyncrl.process.serve import first_error
from asyncrl.process.system import cpu_count
from asyncrl.results.comparison import Score, last_values, ranked, require_metric
from asyncrl.results.groups import grouped, label
from asyncrl.results.journal import evaluation_row
from asyncrl.results.record import RunRecord, as_json
from asyncrl.results.status import stored_status
from asyncrl.run.run import Run
from asyncrl.storage import layout
from asyncrl.sweeps import sharing
from asyncrl.sweeps.manifest import Manifest
from asyncrl.sweeps.space import Point, Space
from asyncrl.telemetry.events import Event
from asyncrl.units import number, plural

if TYPE_CHECKING:
    from asyncrl.sweeps.search import Search, Trial

#: Starts or resumes a run in a folder.
Launch = Callable[[Callable[[], Settings], Path, Share], AbstractAsyncContextManager[Run]]


@dataclass(frozen=True)
class Plan:
    space: Space
    folder: Path
    trials: int | None
    parallel: int | None
    metric: str
    minimize: bool


class Sweep:
    """Making one checks the settings and takes the directory, which `close` gives up.

    Its few writes to `sweep.json` block the loop. They are small, and come only between runs.
    """

    def __init__(self, plan: Plan, launch: Launch) -> None:
        self.plan, self._launch, space = plan, launch, plan.space
        for name, count in (("trials", plan.trials), ("parallel", plan.parallel)):
            if count is not None and count < 1:
                raise ConfigError(f"{name} should be at least 1; got {count}.")
        points = space.extremes() if plan.trials else space.grid()
        configs = [space.config(point) for point in points]
        _require_distinct(space)
        if plan.metric.startswith("eval/") and not all(config.eval.every_steps for config in configs):
            raise ConfigError(f"The metric {plan.metric} needs evaluations. Set eval.every_steps.")
        self.shares = sharing.shares(configs, cpu_count(), plan.parallel, plan.trials or len(points))
        spare_index = len(self.shares) * sharing.indices_per_run(configs)
        #: Told what happens, in sentences.
        self.say: Callable[[str], None] = lambda text: None
        self.live: dict[str, Run] = {}
        #: The report of each run that failed, by the name of its folder.
        self.failures: dict[str, str] = {}
        self.total, self.ended = plan.trials or len(points), 0
        self._refusals: list[ConfigError] = []
        self._points: dict[Path, Point] = {}
        self._search: Search | None = None
        if plan.trials:
            extras.require("search")
            from asyncrl.sweeps import search

            sought = search.describe(space, plan.metric, plan.minimize)
            self._manifest = Manifest(plan.folder, space, sought, spare_index)
            self._search = search.Search(space, self._manifest.trials, plan.trials, plan.minimize)
            for trial in self._search.trials:
                with contextlib.suppress(ConfigError):  # it failed for that reason
                    self._folders_of(trial)
                self.ended += trial.record["state"] != "running"
        else:
            self._manifest = Manifest(plan.folder, space, None, spare_index)
            self._points = {self._manifest.folder_of(point): point for point in points}
            self.ended = sum(map(_is_finished, self._points))

    def close(self) -> None:
        self._manifest.close()

    async def run(self) -> list[Score]:
        """Cancelling it checkpoints and stops the live runs."""
        self._manifest.save()
        waiting = iter([folder for folder in self._points if not _is_finished(folder)])
        try:
            async with asyncio.TaskGroup() as tasks:
                for share in self.shares:
                    search = self._search
                    tasks.create_task(self._search_on(search, share) if search else self._work_through(waiting, share))
        except ExceptionGroup as group:
            raise first_error(group) from None
        if self.ended < self.total:
            self.say(f"The search ends after {plural(self.ended, 'trial')}, as it finds no settings left to try.")
        return self._conclude()

    async def _work_through(self, waiting: Iterator[Path], share: Share) -> None:
        for folder in waiting:
            await self._train(folder, share)
            self.ended += 1

    async def _search_on(self, search: Search, share: Share) -> None:
        while trial := search.next():
            try:
                folders = self._folders_of(trial)
            except ConfigError as error:  # each value is valid, but not these together
                self._fail(f"trial-{trial.number:03}", str(error))
                trial.conclude("fail", [])
            else:
                self._manifest.save()
                stored = as_json(self.plan.space.stored(trial.points[0]))
                tried = {key: value for key, value in stored.items() if key in trial.record["params"]}
                self.say(f"Trial {trial.number}: {label(tried)}")
                trial.conclude(*await self._try(trial, folders, share))
            self._manifest.save()
            self.ended += 1

    async def _try(self, trial: Trial, folders: list[Path], share: Share) -> tuple[str, list[float]]:
        values = []
        for index, folder in enumerate(folders):
            if not _is_finished(folder):
                status = await self._train(folder, share, partial(self._judge, trial, index))
                if status.get("state") != "finished":
                    return "pruned" if status.get("state") == "stopped" else "fail", []
            record = RunRecord.read(folder)
            if (value := last_values(record).get(self.plan.metric)) is None:
                require_metric(ranked(grouped([record]), self.plan.metric), self.plan.metric)
                self._fail(folder.name, "No episode ended, so it has no return. Raise total_steps.")
                return "fail", []
            values.append(value)
        return "complete", values

    def _judge(self, trial: Trial, index: int, run: Run) -> None:
        from asyncrl.sweeps.search import STAGES

        began = time.monotonic()

        def on_event(event: Event) -> None:
            if event["event"] not in ("update", "evaluation"):
                return
            value = (event if event["event"] == "update" else evaluation_row(event)).get(self.plan.metric)
            by_time = (time.monotonic() - began) / (run.config.max_time_s or float("inf"))
            stage = int(STAGES * max(event["steps"] / run.config.total_steps, by_time))
            if value is not None and 0 < stage < STAGES and trial.falls_behind(index, stage, value):
                asyncio.get_running_loop().call_soon(run.lifetime.request_stop, "pruned")

        run.listen(on_event)

    async def _train(self, folder: Path, share: Share, watch: Callable[[Run], None] | None = None) -> dict[str, Any]:
        """The run's last status, which is empty if it failed."""
        name, point = folder.name, self._points[folder]
        try:
            async with self._launch(lambda: self.plan.space.settings(point), folder, share) as run:
                self.live[name] = run
                if watch:
                    watch(run)
                status = await run.wait()
        except (RunFailed, ConfigError) as error:
            if isinstance(error, ConfigError):
                self._refusals.append(error)
            self._fail(name, str(error))
            return {}
        finally:
            self.live.pop(name, None)
        outcome = "was pruned" if status["reason"] == "pruned" else status["state"]
        restarts = f", after {plural(status['restarts'], 'restart')}" if status["restarts"] else ""
        self.say(f"{name} {outcome} at step {status['steps']:,} with return {number(status['return_mean'])}{restarts}.")
        return status

    def _fail(self, name: str, report: str) -> None:
        self.failures[name] = report
        self.say(f"{name} failed, and the rest go on.\n{report}")

    def _folders_of(self, trial: Trial) -> list[Path]:
        folders = []
        for point in trial.points:
            name = f"trial-{trial.number:03}" + (f"_seed={point['seed']}" if "seed" in point else "")
            folders.append(self._manifest.folder_of(point, name))
            self._points[folders[-1]] = point
        return folders

    def _conclude(self) -> list[Score]:
        """Rank the runs, and write the best settings and the plot."""
        from asyncrl.results import plot

        plan = self.plan
        records = [RunRecord.read(folder) for folder in self._points if (folder / layout.RECORD).exists()]
        if not records and self._refusals:
            raise self._refusals[0]
        scores = ranked(grouped(records), plan.metric, minimize=plan.minimize)
        require_metric(scores, plan.metric)
        if best := self.best(scores):
            settings = plan.space.stored(self._points[best.counted[0].folder])
            settings.pop("seed", None)
            self._manifest.write(layout.BEST, dump(settings))
        if any(score.counted for score in scores):
            plot.save(scores, plan.metric, plan.folder / layout.PLOT)
        return scores

    def best(self, scores: list[Score]) -> Score | None:
        """A group that lost a seed, to a failure or to pruning, wins only if all did: its mean is of the lucky ones."""
        finished = [score for score in scores if score.finished]
        return max(finished, key=lambda score: len(score.counted), default=None)


def _is_finished(folder: Path) -> bool:
    return (folder / layout.SUMMARY).exists() and stored_status(folder)["state"] == "finished"


def _require_distinct(space: Space) -> None:
    """Runs whose stored settings are equal would be taken for one run."""
    first = space.extremes()[0]
    for key, axis in space.axes.items():
        if isinstance(axis, list) and len({dump(space.stored({**first, key: value})) for value in axis}) < len(axis):
            raise ConfigError(
                f"The values of {key} cannot be told apart: one is repeated, or they are secrets or Python objects, "
                "which are not stored. Sweep over names, and let the env look them up."
            )
