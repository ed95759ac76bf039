"""What DQN and SAC share: a replay, a fixed ratio of learning to collecting, and target networks."""

import math
from abc import abstractmethod
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from asyncrl.algorithms.base import Algorithm, Metrics, Terms, steps_for_batch
from asyncrl.algorithms.goals import observe_relabelled_rewards, with_achieved_goals
from asyncrl.algorithms.minibatches import averaged
from asyncrl.algorithms.rewards import BinFitter, RewardScaler
from asyncrl.config import Config
from asyncrl.config.algorithms import BUILT_IN, ReplayConfig
from asyncrl.envs.goals import Goals, why_not_relabel
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ConfigError
from asyncrl.models.base import Model
from asyncrl.models.memory import Reading, Recall
from asyncrl.models.outliers import LARGEST
from asyncrl.models.tensors import to_tensor
from asyncrl.replay.buffer import History, Replay, Transitions
from asyncrl.replay.goals import GoalReplay
from asyncrl.replay.sequences import SequenceReplay
from asyncrl.rollout import Rollout
from asyncrl.rollout.data import Array

#: Minibatches drawn from the replay in one go, if their observations are small. Priorities are that many steps old.
_DRAWN_TOGETHER, _DRAWN_BYTES = 16, 1 << 23
_LEAST_BATCHES = 8
_PRIORITIES_SAMPLED = 512
_BEYOND_LOW = {"model.network": "residual", "model.hidden": [128, 128], "algo.lr": 6e-4}


class OffPolicy[S: ReplayConfig, M: Model](Algorithm[S, M]):
    """Each batch is stored, then earns `replay_ratio` gradient steps per env step, however long they take.

    The replay is no part of `state_dict()`: an update that is undone leaves it alone, and the learner saves it apart.
    """

    def setup(self) -> None:
        if self.config.model.memory != "none" and self.model.memory is None:
            raise ConfigError(f"model.memory is set, and {type(self.model).__name__} has no memory. Leave it out.")
        batch = self.config.env.count * self.settings.rollout_steps
        self.goals = Goals(self.spaces) if self.settings.relabel_goals is True else None
        self._replay = self._new_replay(batch, self.settings.replay_size)
        self._owed = 0.0
        self._obs_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self.spaces.obs_specs)

    @classmethod
    def defaults(cls, config: Config, spaces: Spaces) -> dict[str, Any]:
        algo, remembers = cast(ReplayConfig, config.algo), config.model.memory != "none"
        if remembers and algo.relabel_goals is True:
            raise ConfigError("algo.relabel_goals=true does not work with model.memory. Leave one of them out.")
        if not config.is_auto("algo.epochs") and config.algo.epochs != 1:
            raise ConfigError("An algorithm with a replay has no algo.epochs. Set algo.replay_ratio.")
        defaults = super().defaults(config, spaces) | {
            "algo.rollout_steps": steps_for_batch(128, config, least=4),
            "algo.learning_starts": min(2000, config.total_steps // 20),
            "algo.relabel_goals": algo.name in BUILT_IN and not remembers and not why_not_relabel(spaces),
            "algo.max_grad_norm": 10.0,
            "model.activation": "relu",
        }
        return defaults if algo.effort == "low" else defaults | _BEYOND_LOW

    @classmethod
    def reward_scaler(cls, config: Config) -> RewardScaler:
        return BinFitter(config.algo.gamma) if config.model.network == "residual" else super().reward_scaler(config)

    @property
    def gradient_steps(self) -> Tensor:
        return self.optimizer.steps

    @property
    def replay(self) -> Replay:
        return self._replay

    def first_priorities(self, places: Array) -> Array | float:
        return 1.0

    def prioritize_restored(self) -> None:
        """All start at the mean of a sample, as a million steps would take minutes to pass through a network."""
        if self._replay.steps:
            places, _ = self._replay.sample(_PRIORITIES_SAMPLED, np.random.default_rng(0))
            self._replay.scale_priorities(float(np.mean(self.first_priorities(places))))

    @abstractmethod
    def learn(self, lr: Tensor, batches: list[Transitions[Tensor]], places: Array, priorities: Array) -> list[Terms]:
        """One gradient step on each minibatch. `places` and `priorities` are [minibatches, size]."""

    def update(self, rollout: Rollout[Tensor], steps: int) -> Metrics | None:
        self.scale_rewards.observe(rollout)
        if self.goals:
            observe_relabelled_rewards(self.scale_rewards, rollout, self.goals)
        self._store(rollout)
        if self._replay.steps >= self.settings.learning_starts:
            self._owed += rollout.rewards.numel() * self.settings.replay_ratio
        due, self._owed = divmod(self._owed, 1)
        metrics = self._learn(int(due), self.learning_rate(steps)) if due else None
        self.model.observe(with_achieved_goals(rollout, self.goals) if self.goals else rollout)
        return metrics

    def trial(self, rollout: Rollout[Tensor]) -> None:
        real, self._replay = self._replay, self._new_replay(rollout.rewards.numel(), 0)
        self._store(rollout)
        self._learn(1, 0.0)
        self._replay = real

    def buffer_bytes(self) -> int:
        return min(self._obs_bytes * self.settings.replay_size, int(self.settings.replay_memory_mb * 1e6))

    def read(self, places: Array) -> Transitions[Tensor]:
        """Transitions on the device, with scaled returns and raw observations."""
        raw, device = self._replay.read(places), self.device
        obs, next_obs = ([to_tensor(leaf, device) for leaf in leaves] for leaves in (raw.obs, raw.next_obs))
        # The very first reward is stored as it came, and may since have proved an outlier.
        most = min(self.settings.n_steps * float(self.scale_rewards.guard.bound), LARGEST)
        returns = self.scale_rewards(to_tensor(raw.returns.clip(-most, most), device))
        return Transitions(obs, to_tensor(raw.actions, device), returns, to_tensor(raw.discounts, device), next_obs)

    def readings(self, batch: Transitions[Tensor]) -> tuple[Reading, Reading]:
        """What the networks read of `obs`, and of `next_obs`."""
        model, history = self.model, batch.history
        if history is None or model.memory is None:
            return model.encoder.prepare(batch.obs), model.encoder.prepare(batch.next_obs)
        prepared = model.encoder.prepare([leaf.flatten(0, 1) for leaf in history.obs])
        previous = model.memory.previous(model.encode_actions(history.last_actions), history.last_rewards)
        shared = prepared, previous * ~history.starts[..., None], history.starts
        return Recall(*shared, history.now), Recall(*shared, history.following)

    def _store(self, rollout: Rollout[Tensor]) -> None:
        places = self._replay.add(rollout.map(lambda tensor: tensor.cpu().numpy()))
        self._replay.prioritize(places, self.first_priorities(places))

    def _learn(self, count: int, lr: float) -> Metrics:
        size, results = self.settings.minibatch_size, []
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        together = max(2, min(_DRAWN_TOGETHER, _DRAWN_BYTES // (size * self._obs_bytes)))
        self.train()
        for done in range(0, count, together):
            results += self.learn(self.scalar(lr), *self._draw(min(together, count - done), random))
        self.eval()
        stored = min(self._replay.steps, self._replay.capacity)
        return {**averaged(results), "gradient_steps": self.gradient_steps, "replay_steps": stored, "lr": lr}

    def _draw(self, count: int, random: np.random.Generator) -> tuple[list[Transitions[Tensor]], Array, Array]:
        """So many minibatches, with their places and priorities."""
        replay, size = self._replay, self.settings.minibatch_size
        if not isinstance(replay, SequenceReplay):
            places, priorities = replay.sample(count * size, random)
            return _split(self.read(places), size), places.reshape(-1, size), priorities.reshape(-1, size)
        drawn = [replay.sample_sequences(size, random) for _ in range(count)]
        places = np.stack([own for own, _ in drawn])
        batches = _split(self.read(places.ravel()), size)
        for batch, (_, raw) in zip(batches, drawn, strict=True):
            others = raw.last_actions, raw.last_rewards, raw.starts, raw.now, raw.following
            obs = [to_tensor(leaf, self.device) for leaf in raw.obs]
            batch.history = History(obs, *(to_tensor(array, self.device) for array in others))
        return batches, places, np.ones(places.shape)

    def _new_replay(self, batch: int, size: int) -> Replay:
        """Never so small that a batch would overwrite its own entries."""
        algo, least = self.settings, _LEAST_BATCHES * batch
        arguments = max(size, least), algo.gamma, algo.n_steps, algo.replay_memory_mb * 1e6, least
        if self.model.memory:
            return SequenceReplay(algo.sequence_steps, *arguments)
        return GoalReplay(self.goals, *arguments) if self.goals else Replay(*arguments)


def _split(drawn: Transitions[Tensor], size: int) -> list[Transitions[Tensor]]:
    obs, next_obs = (zip(*(x.split(size) for x in leaves), strict=True) for leaves in (drawn.obs, drawn.next_obs))
    others = (x.split(size) for x in (drawn.actions, drawn.returns, drawn.discounts))
    return [Transitions(*fields) for fields in zip(obs, *others, next_obs, strict=True)]
