"""The evaluators of a run, which play episodes side by side."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from asyncrl.config.fields import Code
from asyncrl.context import Context
from asyncrl.envs.spaces import Description
from asyncrl.evaluation.handle import EvaluatorHandle
from asyncrl.evaluation.job import Job
from asyncrl.evaluation.messages import Episode
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.telemetry.infos import InfoTally, with_names
from asyncrl.telemetry.status import ProcessStatus


class Evaluators:
    """Each has a process with one env and its own copy of the policy. Their env indices start at `first_index`."""

    def __init__(self, context: Context, first_index: int, against: Code | None = None) -> None:
        """`against` is an opponent, as under `agents.fixed`."""
        self.against = against
        self.context, settings = context, context.config.eval
        count = min(settings.env.count, settings.episodes)
        self.handles = [EvaluatorHandle(self, number, first_index + number) for number in range(count)]
        self.job: Job | None = None
        #: The spaces of the training env, while the evaluation env is yet to be compared with them.
        self.to_check: Description | None = None
        #: Once training has begun, no fault of an evaluator's may end it.
        self.training = False
        self._changed = asyncio.Event()
        self._metrics: set[str] = set()
        self._warned: set[str] = set()

    async def accompany(self, tasks: asyncio.TaskGroup, spaces: Description) -> None:
        """Start beside a run. A separate env is built at once, so that a mistake in it is refused before training."""
        self.to_check = spaces if self.context.evaluation else None
        for handle in self.handles:
            tasks.create_task(handle.supervise())
        await self.until(lambda: self.to_check is None)  # the first fault or missed deadline ends this too
        self.training = True

    async def evaluate(
        self, checkpoint: Checkpoint, *, sample: bool = False, video: Path | None = None
    ) -> dict[str, Any]:
        count = self.context.config.eval.episodes
        self.job = job = Job(checkpoint, count, len(self.handles), sample=sample, video=video)
        self.wake()
        await self.until(lambda: job.done)
        episodes = [job.finished[number] for number in sorted(job.finished)]
        returns = [episode.total_reward for episode in episodes]
        error = job.failed[min(job.failed)].scrubbed(self.context.events.redact).report() if job.failed else None
        return {
            "return_mean": fmean(returns) if returns else None,
            "return_std": pstdev(returns) if returns else None,
            "returns": returns,
            "lengths": [episode.length for episode in episodes],
            "capped": sum(episode.capped for episode in episodes),
            "failed": len(job.failed),
            "error": error,
            **self._info_means(episodes),
            **_agents_means(episodes),
        }

    def wake(self) -> None:
        """Call after any change that someone may be waiting for."""
        self._changed.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def status(self) -> ProcessStatus:
        """That of the first evaluator, with the restarts and the memory of them all."""
        sizes = [handle.memory_mb for handle in self.handles if handle.memory_mb]
        status = self.handles[0].status()
        if any(handle.state == "evaluating" for handle in self.handles):
            status["state"] = "evaluating"
        status["restarts"] = sum(handle.restarts for handle in self.handles)
        status["memory_mb"] = round(sum(sizes), 1) if sizes else None
        return status

    def _info_means(self, episodes: list[Episode]) -> dict[str, dict[str, float]]:
        log = self.context.config.log
        tally = InfoTally(log.info_keys, log.info_sums, patience=1, known=self._metrics)
        counted = tally.count([episode.infos for episode in episodes])
        self._metrics |= set(counted)
        learner_warns = self.training and not self.context.evaluation
        names = {name for episode in episodes for name in episode.info_names}
        for warning in tally.take_warnings():
            if warning.action not in self._warned and not learner_warns:
                self._warned.add(warning.action)
                self.context.events.warning(replace(with_names(warning, names), who="the evaluation env"))
        means: dict[str, dict[str, float]] = {"info": {}, "info_sum": {}}
        for metric, values in counted.items():
            group, _, key = metric.partition("/")
            means[group][key] = fmean(values)
        return means


def _agents_means(episodes: list[Episode]) -> dict[str, Any]:
    """An agent's mean is over the games that it took part in."""
    games = [episode.by_agent for episode in episodes if episode.by_agent is not None]
    names = dict.fromkeys(name for game in games for name in game)
    means: dict[str, Any] = {}
    if games:
        means["return_by_agent"] = {name: fmean(game[name] for game in games if name in game) for name in names}
    if scores := [episode.score for episode in episodes if episode.score is not None]:
        for name, score in (("win_rate", 1), ("draw_rate", 0.5), ("loss_rate", 0)):
            means[name] = scores.count(score) / len(scores)
    return means
