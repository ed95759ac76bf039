"""What the supervisor can ask of the evaluator."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.local import EnvService
from asyncrl.errors import Phase
from asyncrl.evaluation.messages import Episode
from asyncrl.evaluation.video import Recorder
from asyncrl.storage.checkpoints import Checkpoint


class Evaluator(EnvService):
    """Plays whole episodes on one env, one after another, so that short episodes are not favoured."""

    _env: CheckedEnv | None = None

    def open(self, index: int) -> None:
        """Build the env, unless it is there."""
        if self._env is None:
            self._env, self._rows = self.envs.open(index)

    def discard(self, index: int) -> None:
        """Close the env after a fault."""
        self._env = None
        self.envs.discard(index)

    def load_policy(self, checkpoint: Checkpoint, encoder: str | Callable[..., Any] | None) -> None:
        self.heartbeat.enter(Phase.BOOT)
        from asyncrl.policy.saved import Policy

        self.heartbeat.enter(Phase.MODEL)
        self._policy = Policy(checkpoint, trust_code=True, encoder=encoder)

    def play(self, seed: int, sample: bool, cap: int, video: Path | None) -> Episode:
        """`cap` ends an episode of an env that has no time limit."""
        envs, env, rows = self.envs, self._env, self._rows
        assert env is not None
        env.require(self._policy.spaces)
        env.use_shaping()  # for the policy's memory, which must run as it did in training
        envs.reset(env, rows, seed, global_seed=seed)
        self._policy.reset(seed)
        recorder = video and Recorder(envs, env.env, video)
        reward, terminated, truncated = 0.0, False, False
        while not (terminated or truncated) and (env.built.has_limit or env.steps < cap):
            if recorder:
                recorder.capture()
            self.heartbeat.proceed(Phase.POLICY)
            action = self._policy.act_on_rows(rows, sample, reward)
            envs.record(env, self._policy.last_raw_action, rows)
            reward, terminated, truncated = envs.step(env, action, rows)
            if env.goes_on:
                self._policy.reset()
                reward, terminated = 0.0, False
        if recorder:
            recorder.capture()
            recorder.finish()
        return Episode(env.total_reward, env.steps, capped=not (terminated or truncated))
