"""One evaluator, as the supervisor sees it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from asyncrl.envs.health import pause_before_retry
from asyncrl.envs.supervised import EnvProcess
from asyncrl.errors import Fault, Phase, RunFailed
from asyncrl.evaluation.job import Job
from asyncrl.process.child import Child, ChildFault
from asyncrl.recipe import EnvRecipe
from asyncrl.seeds import Seeds

if TYPE_CHECKING:
    from asyncrl.evaluation.pool import Evaluators
    from asyncrl.evaluation.service import Evaluator

_EVALUATION_STREAMS = 1 << 30


class EvaluatorHandle(EnvProcess["Evaluator"]):
    """Every evaluation of a run plays the same seeds, so scores compare.

    An episode that a fault cuts is tried again on its own seed: another seed would favour the episodes that do not
    crash. One that cannot be finished is counted as failed. No fault of the env's ends the run from here.
    """

    def __init__(self, pool: Evaluators, number: int, env_index: int) -> None:
        name = f"evaluator {number}" if number else "the evaluator"
        super().__init__(pool.context, name, "asyncrl.evaluation.service:Evaluator")
        self._pool, self._number, self._index = pool, number, env_index
        self._seeds = Seeds(pool.context.seeds.seed, (_EVALUATION_STREAMS, 0))
        #: What it is working on. It has a job but no episode while it gets ready.
        self._job: Job | None = None
        self._episode: int | None = None

    @property
    def recipe(self) -> EnvRecipe:
        return self.context.evaluation_recipe

    async def work(self, child: Child[Evaluator]) -> None:
        pool = self._pool
        self._loaded = False
        self._policy_of: Job | None = None
        if self._checking:
            await self._open(child)
            assert pool.to_check is not None
            await child.call(child.service.check, pool.to_check, self.context.config.model.critic_only)
            pool.to_check = None
        while True:
            pool.wake()
            self.state = "waiting"
            await child.during(pool.until(self._has_work))
            assert pool.job is not None
            self.state, self._job = "evaluating", pool.job
            try:
                await self._play_next(child, pool.job)
            except ChildFault as error:
                # Where the env cannot be built, a fresh process may be able to.
                if child.lost.done() or not self._loaded or error.fault.phase == Phase.BUILD:
                    raise
                self.judge(error.fault)
                await child.call(child.service.discard, self._index)
            self._job = None

    def judge(self, fault: Fault) -> float:
        pool, job, episode = self._pool, self._job, self._episode
        self._job = self._episode = None
        if not pool.training:
            self._refuse_mistake(fault)
        if self._checking:
            pool.to_check = None
        pool.wake()
        if fault.kind == "requested":
            return 0.0
        if fault.kind != "config":
            fault = self.store_fault(fault)
            self.count_restart(fault, self.name)
        outcome, pause_s = "It is being replaced.", 0.0
        if job is not None and episode is not None:
            outcome = f"That episode is {'tried again' if job.note_cut(episode, fault) else 'counted as failed'}."
        elif job is not None and not job.note_false_start(self._number, fault):
            outcome = "It takes no further part in this evaluation."
        elif job is not None:
            outcome = "It tries again."
            # Only an env that cannot be built is given time: a crash in an episode is met again at once or not at all.
            if fault.phase == Phase.BUILD:
                pause_s = pause_before_retry(job.false_starts(self._number), self.rules.restart_backoff_s)
        self.context.events.fault(replace(fault, outcome=outcome), restarted=True)
        return pause_s

    @property
    def _checking(self) -> bool:
        return self._number == 0 and self._pool.to_check is not None

    def _has_work(self) -> bool:
        return self._pool.job is not None and self._pool.job.has_work_for(self._number)

    def _refuse_mistake(self, fault: Fault) -> None:
        if self._checking and (fault.kind == "config" or (fault.kind, fault.phase) == ("bad_data", Phase.BUILD)):
            raise RunFailed(Fault("config", "refused the settings", f"eval.env cannot be used: {fault.detail}"))
        self.refuse_hopeless(fault)

    async def _open(self, child: Child[Evaluator]) -> None:
        if not self._loaded:
            await self.load(child, self._seeds)
            self._loaded = True
        await child.call(child.service.open, self._index)

    async def _play_next(self, child: Child[Evaluator], job: Job) -> None:
        config, evaluator = self.context.config, child.service
        await self._open(child)
        if self._policy_of is not job:
            model = self.context.model_config
            await child.call(evaluator.load_policy, job.checkpoint, model, self._pool.against, job.sample)
            self._policy_of = job
        self._episode = number = job.take(self._number)
        if number is not None:
            seed, cap = int(self._seeds.at(number)), config.eval.max_episode_steps
            job.finished[number] = await child.call(evaluator.play, number, seed, job.sample, cap, job.video_of(number))
            self._episode = None
