"""Evaluating during training, and keeping the best checkpoint."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncrl.context import Context
from asyncrl.errors import CheckpointError, Fault
from asyncrl.evaluation.pool import Evaluators
from asyncrl.learner.handle import LearnerHandle
from asyncrl.learner.progress import Progress
from asyncrl.storage import best, checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.directory import RunDirectory


class BestKeeper:
    """Training never waits for an evaluation; those that fall due while one is under way are merged and counted."""

    def __init__(self, context: Context, directory: RunDirectory, learner: LearnerHandle) -> None:
        self._context, self._directory, self._learner = context, directory, learner
        self.evaluators = Evaluators(context, context.config.env.count)
        self.last: dict[str, Any] | None = None
        self._turn = asyncio.Lock()
        self._evaluated = learner.progress

    async def evaluate_regularly(self) -> None:
        while True:
            await asyncio.sleep(0.02)
            if self._due():
                await self.evaluate()

    async def evaluate(self) -> None:
        async with self._turn:
            if self.last and self.last["steps"] == self._learner.progress.steps:
                return None
            saved = await self._learner.save("candidate")
            skipped, self._evaluated = max(0, self._due() - 1), self._learner.progress
            if isinstance(saved, Path):
                try:
                    self.last = await self._score(saved, skipped)
                    return self._context.events.emit("evaluation", **self.last)
                except (OSError, CheckpointError) as error:
                    saved = Fault("disk", "could not keep the best checkpoint", str(error))
            if saved is not None:
                self._context.events.fault(replace(saved, outcome="This evaluation was skipped."))
                self.last = {"steps": self._learner.progress.steps}
            return None

    def _due(self) -> int:
        """How many evaluations have fallen due since the last began. A policy that has not changed needs none."""
        every, now = self._context.config.eval.every_steps, self._learner.progress
        assert every is not None
        if now.steps < self._evaluated.steps:  # the learner went back to a checkpoint
            self._evaluated = now
        return min(now.steps // every - self._evaluated.steps // every, now.updates - self._evaluated.updates)

    async def _score(self, path: Path, skipped: int) -> dict[str, Any]:
        candidate = await self._directory.blocking(checkpoints.read, path)
        self._evaluated = Progress.read(candidate.meta)
        result = await self.evaluators.evaluate(candidate)
        result = {"steps": candidate.steps, **result, "skipped": skipped}
        if result.get("error"):
            result["error"] = self._context.events.redact(result["error"])
        is_best = await self._directory.blocking(_keep_if_best, self._directory.checkpoints, candidate, result)
        return {**result, "best": is_best}


def _keep_if_best(folder: Path, candidate: Checkpoint, result: dict[str, Any]) -> bool:
    meta = {**candidate.meta, "evaluation": result}
    if is_best := bool(result["returns"]) and best.is_new_best(folder, meta):
        replace(candidate, path=folder / checkpoints.BEST, meta=meta).write(room=folder / checkpoints.CANDIDATE)
    return is_best
