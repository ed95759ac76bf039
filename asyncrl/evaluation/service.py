"""What the supervisor can ask of the evaluator."""

from pathlib import Path
from typing import TYPE_CHECKING

from asyncrl.agents.game import Game
from asyncrl.agents.roster import has_agents
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.infos import take_names
from asyncrl.envs.local import EnvService
from asyncrl.envs.spaces import Description, Spaces
from asyncrl.envs.visible import Visible
from asyncrl.errors import ConfigError, Phase
from asyncrl.evaluation.messages import Episode
from asyncrl.evaluation.video import Recorder
from asyncrl.storage.checkpoints import Checkpoint

if TYPE_CHECKING:
    from asyncrl.config import Config
    from asyncrl.config.fields import Code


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

    def check(self, trained_on: Description, critic_only: list[str]) -> None:
        """Refuse an env that a policy for those spaces could not play."""
        self._require(Visible(Spaces(trained_on), critic_only).spaces, critic_only)

    def load_policy(self, checkpoint: Checkpoint, config: Config, against: Code | None, sample: bool) -> None:
        self.heartbeat.enter(Phase.BOOT)
        from asyncrl.evaluation.matches import Matches
        from asyncrl.policy.saved import Policy

        self.heartbeat.enter(Phase.MODEL)
        if isinstance(self._env, Game):
            self._matches = Matches(checkpoint, self._env, config, against, sample)
        elif has_agents(checkpoint.meta["spaces"]):
            raise ConfigError("The env has a single agent, and the run was trained on an env with several.")
        elif against:
            raise ConfigError("--against needs an env with several agents, and this one has a single agent.")
        else:
            self._policy = Policy(checkpoint, trust_code=True, encoder=config.model.encoder)

    def play(self, number: int, seed: int, sample: bool, cap: int, video: Path | None) -> Episode:
        """`cap` ends an episode of an env that has no time limit."""
        envs, env, rows = self.envs, self._env, self._rows
        assert env is not None
        if isinstance(env, Game):
            envs.reset(env, rows, seed, global_seed=seed)
            return self._matches.play(envs, env, number, seed, cap, Recorder(envs, env.env, video) if video else None)
        seen = self._require(self._policy.acting_spaces, self._policy.critic_only).pick(rows)
        env.use_shaping()  # for the policy's memory, which must run as it did in training
        envs.reset(env, rows, seed, global_seed=seed)
        self._policy.reset(seed)
        recorder = video and Recorder(envs, env.env, video)
        reward, terminated, truncated = 0.0, False, False
        while not (terminated or truncated) and (env.built.has_limit or env.steps < cap):
            if recorder:
                recorder.capture()
            self.heartbeat.proceed(Phase.POLICY)
            action = self._policy.act_on_rows(seen, sample, reward)
            envs.record(env, self._policy.last_raw_action, rows)
            reward, terminated, truncated = envs.step(env, action, rows)
            if env.goes_on:
                self._policy.reset()
                reward, terminated = 0.0, False
        if recorder:
            recorder.capture()
            recorder.finish()
        total_reward, length, infos = env.outcome()
        return Episode(total_reward, length, not (terminated or truncated), infos, info_names=take_names())

    def _require(self, expected: Spaces, critic_only: list[str]) -> Visible:
        """The env need not have the keys that only the critic saw."""
        assert self._env is not None
        visible = Visible(self._env.spaces, critic_only)
        if differences := visible.spaces.differences(expected):
            raise ConfigError(f"The env has other spaces than the policy was built for: {differences}.")
        return visible
