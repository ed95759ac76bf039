"""What the supervisor can ask of the evaluator."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncrl.envs.build import seed_globals
from asyncrl.envs.local import EnvService, LocalEnvs
from asyncrl.errors import Phase
from asyncrl.evaluation.messages import Episode
from asyncrl.evaluation.video import Recorder
from asyncrl.recipe import EnvRecipe
from asyncrl.seeds import Seeds
from asyncrl.storage.checkpoints import Checkpoint


class Evaluator(EnvService):
    """Plays whole episodes on one env, one after another, so that short episodes are not favoured."""

    def build(self, recipe: EnvRecipe, index: int, seeds: Seeds) -> None:
        self._host = LocalEnvs(self.heartbeat, recipe, seeds, 0)
        self._env, self._built, self._rows = self._host.open(index)

    def load(self, checkpoint: Checkpoint, encoder: str | Callable[..., Any] | None) -> None:
        self.heartbeat.enter(Phase.BOOT)
        from asyncrl.policy.saved import Policy

        self.heartbeat.enter(Phase.MODEL)
        self._policy = Policy(checkpoint, trust_code=True, encoder=encoder)
        self._env.require(self._policy.spaces)

    def play(self, seed: int, sample: bool, cap: int, video: Path | None) -> Episode:
        """`cap` ends an episode of an env that has no time limit."""
        host, env, rows = self._host, self._env, self._rows
        seed_globals(seed)
        host.reset(env, rows, seed)
        self._policy.reset(seed)
        recorder = video and Recorder(host, env.env, video)
        reward, terminated, truncated = 0.0, False, False
        while not (terminated or truncated) and (self._built.has_limit or env.steps < cap):
            if recorder:
                recorder.capture()
            self.heartbeat.proceed(Phase.POLICY)
            reward, terminated, truncated = host.step(env, self._policy.act_on_rows(rows, sample, reward), rows)
        if recorder:
            recorder.capture()
            recorder.finish()
        return Episode(env.total_reward, env.steps, capped=not (terminated or truncated))
