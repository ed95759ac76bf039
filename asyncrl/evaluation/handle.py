"""Evaluation, in a supervised process of its own."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from asyncrl.context import Context
from asyncrl.envs.supervised import SupervisedEnvs
from asyncrl.evaluation.messages import Episode
from asyncrl.process.child import Child
from asyncrl.seeds import Seeds
from asyncrl.storage.checkpoints import Checkpoint

_EVALUATION_STREAMS = 1 << 30


@dataclass
class _Job:
    checkpoint: Checkpoint
    count: int
    sample: bool
    video: Path | None
    episodes: list[Episode] = field(default_factory=list)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class EvaluatorHandle(SupervisedEnvs):
    """Every evaluation of a run plays the same seeds, so scores compare. An episode cut by a fault is not counted."""

    def __init__(self, context: Context, env_index: int) -> None:
        super().__init__(context, "the evaluator", "asyncrl.evaluation.service:Evaluator")
        self._index = env_index
        self._job: _Job | None = None
        self._has_job = asyncio.Event()

    async def evaluate(
        self, checkpoint: Checkpoint, count: int, *, sample: bool = False, video: Path | None = None
    ) -> dict[str, Any]:
        self._job = job = _Job(checkpoint, count, sample, video)
        self._has_job.set()
        await job.done.wait()
        returns = [episode.total_reward for episode in job.episodes]
        return {
            "return_mean": fmean(returns),
            "return_std": pstdev(returns),
            "returns": returns,
            "lengths": [episode.length for episode in job.episodes],
            "capped": sum(episode.capped for episode in job.episodes),
        }

    async def work(self, child: Child) -> None:
        config = self.context.config
        seeds = Seeds(self.context.seeds.seed, (_EVALUATION_STREAMS, self.incarnation))
        await child.call(child.service.build, self.context.recipe, self._index, seeds)
        while True:
            self.state = "waiting"
            await child.during(self._has_job.wait())
            job = self._job
            assert job is not None
            self.state = "evaluating"
            await child.call(child.service.load, job.checkpoint, config.model.encoder)
            while len(job.episodes) < job.count:
                seed = int(seeds.at(len(job.episodes)))
                video = None if job.episodes else job.video
                job.episodes.append(
                    await child.call(child.service.play, seed, job.sample, config.eval.max_episode_steps, video)
                )
                self.budget.worked()
            self._has_job.clear()
            job.done.set()
