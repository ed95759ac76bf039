"""The evaluator, as the supervisor sees it."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any

from asyncrl.context import Context
from asyncrl.envs.health import pause_before_retry
from asyncrl.envs.supervised import EnvProcess
from asyncrl.errors import Fault, Phase
from asyncrl.evaluation.messages import Episode
from asyncrl.process.child import Child, ChildFault
from asyncrl.seeds import Seeds
from asyncrl.storage.checkpoints import Checkpoint

if TYPE_CHECKING:
    from asyncrl.evaluation.service import Evaluator

_EVALUATION_STREAMS = 1 << 30
#: How often an episode is tried. A hang takes a whole deadline, so it counts for several.
_TRIES, _TRIES_PER_HANG = 8, 3


@dataclass
class _Job:
    checkpoint: Checkpoint
    count: int
    sample: bool
    video: Path | None
    episodes: list[Episode] = field(default_factory=list)
    #: The first fault of each episode that could not be finished; and the faults of the one in hand.
    failed: list[Fault] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    done: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def played(self) -> int:
        return len(self.episodes) + len(self.failed)

    def note(self, fault: Fault) -> None:
        """Give up on the episode once it is out of tries, and on all the rest if the env could not even be built."""
        self.faults.append(fault)
        if sum(_TRIES_PER_HANG if each.kind == "hang" else 1 for each in self.faults) >= _TRIES:
            unbuilt = all(each.phase in (Phase.BOOT, Phase.BUILD) for each in self.faults[1:])
            self.failed += self.faults[:1] * (self.count - self.played if unbuilt else 1)
            self.faults = []


class EvaluatorHandle(EnvProcess["Evaluator"]):
    """Every evaluation of a run plays the same seeds, so scores compare.

    An episode that a fault cuts is tried again on its own seed: another seed would favour the episodes that do not
    crash. One that cannot be finished is counted as failed. No fault of the env's ends the run from here.
    """

    def __init__(self, context: Context, env_index: int) -> None:
        super().__init__(context, "the evaluator", "asyncrl.evaluation.service:Evaluator")
        self._index = env_index
        self._seeds = Seeds(context.seeds.seed, (_EVALUATION_STREAMS, 0))
        self._job: _Job | None = None
        self._has_job = asyncio.Event()

    async def evaluate(
        self, checkpoint: Checkpoint, count: int, *, sample: bool = False, video: Path | None = None
    ) -> dict[str, Any]:
        self._job = job = _Job(checkpoint, count, sample, video)
        self._has_job.set()
        await job.done.wait()
        returns = [episode.total_reward for episode in job.episodes]
        error = job.failed[0].scrubbed(self.context.events.redact).report() if job.failed else None
        return {
            "return_mean": fmean(returns) if returns else None,
            "return_std": pstdev(returns) if returns else None,
            "returns": returns,
            "lengths": [episode.length for episode in job.episodes],
            "capped": sum(episode.capped for episode in job.episodes),
            "failed": len(job.failed),
            "error": error,
        }

    async def work(self, child: Child[Evaluator]) -> None:
        loaded = False
        self._policy_of: _Job | None = None
        while True:
            self.state = "waiting"
            await child.during(self._has_job.wait())
            job = self._job
            assert job is not None
            self.state = "evaluating"
            if not loaded and job.played < job.count:
                await self.load(child, self._seeds)
                loaded = True
            while job.played < job.count:
                await self._try_episode(child, job)
            self._has_job.clear()
            job.done.set()

    def judge(self, fault: Fault) -> float:
        self.refuse_hopeless(fault)
        if fault.kind == "requested":
            return 0.0
        fault = self.kept(fault)
        self.count_restart(fault, self.name)
        job, outcome = self._job, "It is being replaced."
        if job is not None and self.state == "evaluating" and job.played < job.count:
            job.note(fault)
            outcome = "That episode is tried again." if job.faults else "That episode is counted as failed."
        self.context.events.fault(replace(fault, outcome=outcome), restarted=True)
        # Only an env that cannot be built is given time: a crash in an episode is met again at once or not at all.
        unbuilt = job is not None and fault.phase == Phase.BUILD
        return pause_before_retry(len(job.faults), self.rules.restart_backoff_s) if job and unbuilt else 0.0

    async def _try_episode(self, child: Child[Evaluator], job: _Job) -> None:
        config, evaluator = self.context.config, child.service
        seed, video = int(self._seeds.at(job.played)), None if job.episodes else job.video
        try:
            await child.call(evaluator.open, self._index)
            if self._policy_of is not job:
                await child.call(evaluator.load_policy, job.checkpoint, config.model.encoder)
                self._policy_of = job
            episode = await child.call(evaluator.play, seed, job.sample, config.eval.max_episode_steps, video)
        except ChildFault as error:
            if child.lost.done() or error.fault.phase == Phase.BUILD:  # a fresh process may be able to build it
                raise
            self.judge(error.fault)
            await child.call(evaluator.discard, self._index)
        else:
            job.episodes.append(episode)
            job.faults = []
