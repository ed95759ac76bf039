"""Evaluating during training, and keeping the best checkpoint."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from asyncrl.context import Context
from asyncrl.errors import CheckpointError, Fault
from asyncrl.evaluation.handle import EvaluatorHandle
from asyncrl.learner.handle import LearnerHandle
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.storage.directory import RunDirectory

CANDIDATE = ".candidate.ckpt"


class BestKeeper:
    """Training never waits for an evaluation; those that fall due while one is under way are merged into one."""

    def __init__(self, context: Context, directory: RunDirectory, learner: LearnerHandle) -> None:
        self._context, self._directory, self._learner = context, directory, learner
        self.evaluator = EvaluatorHandle(context, context.config.env.count)
        self.last: dict[str, Any] | None = None
        self._turn = asyncio.Lock()

    async def evaluate_regularly(self, meta: Callable[[], dict[str, Any]]) -> None:
        every = self._context.config.eval.every_steps
        assert every is not None
        while True:
            period = (self.last["steps"] if self.last else self._learner.progress.steps) // every
            while self._learner.progress.steps // every <= period:
                await asyncio.sleep(0.02)
            await self.evaluate(meta())
            await asyncio.sleep(0.02)

    async def evaluate(self, meta: dict[str, Any]) -> None:
        async with self._turn:
            if self.last and self.last["steps"] == self._learner.progress.steps:
                return None
            saved = await self._learner.save(meta, CANDIDATE)
            if isinstance(saved, Path):
                candidate = await self._directory.blocking(checkpoints.read, saved)
                result = await self.evaluator.evaluate(candidate, self._context.config.eval.episodes)
                try:
                    self.last = await self._directory.blocking(_keep_if_best, candidate, result)
                    return self._context.events.emit("evaluation", **self.last)
                except OSError as error:
                    saved = Fault("disk", "could not write the best checkpoint", error.strerror or "")
            if saved is not None:
                self._context.events.fault(replace(saved, outcome="This evaluation was skipped."))
            self.last = {"steps": self._learner.progress.steps}
            return None


def _keep_if_best(candidate: Checkpoint, result: dict[str, Any]) -> dict[str, Any]:
    """The score to beat is stored inside the best checkpoint, so the two cannot disagree after a crash."""
    best = candidate.path.with_name(checkpoints.BEST)
    result = {"steps": candidate.meta["progress"]["steps"], **result, "best": bool(result["returns"])}
    with contextlib.suppress(CheckpointError):
        result["best"] = result["best"] and _rank(result) >= _rank(checkpoints.read(best).meta["evaluation"])
    if result["best"]:
        replace(candidate, path=best, meta={**candidate.meta, "evaluation": result}).write()
    return result


def _rank(result: dict[str, Any]) -> tuple[float, float]:
    failed = result.get("failed", 0)
    return -failed / (failed + len(result["returns"])), result["return_mean"]
