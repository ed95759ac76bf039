"""What the runtime asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from asyncrl import references
from asyncrl.algorithms.optimizer import ADAM, Optimizer
from asyncrl.algorithms.rewards import RewardScaler
from asyncrl.config import Config
from asyncrl.config.algorithms import BUILT_IN, AlgoConfig
from asyncrl.config.validate import validate_algo
from asyncrl.envs.goals import Goals
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ConfigError, Fault
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.base import Model
from asyncrl.models.outliers import Guard
from asyncrl.models.residual import unit_rows
from asyncrl.models.zoom import Zoom
from asyncrl.rollout import Rollout

Metrics = dict[str, Tensor | float]
Terms = dict[str, Tensor]


class Algorithm[S: AlgoConfig, M: Model](nn.Module, ABC):
    """Keep all that must outlive an update in parameters and buffers.

    The runtime checkpoints `state_dict()`, and puts it back when an update fails or leaves a non-finite number.
    """

    #: The keys under `algo`.
    Settings: ClassVar[type[AlgoConfig]] = AlgoConfig
    #: If set, the workers fill `Rollout.hindsight`.
    goals: Goals | None = None

    def __init__(self, config: Config, spaces: Spaces, model: M, heartbeat: Callable[[], None]) -> None:
        super().__init__()
        self.config, self.settings, self.spaces = config, cast(S, config.algo), spaces
        self.model, self._heartbeat = model, heartbeat
        self.device = next(model.parameters()).device
        self.scale_rewards = self.reward_scaler(config).to(self.device)
        #: Call this in place of `gradient_step`. The learner may put a compiled one here.
        self.step: Callable[..., Terms] = self.gradient_step
        self._guards = [self.scale_rewards.guard, *(x for x in model.modules() if isinstance(x, Guard))]
        self._zooms = [x for x in model.modules() if isinstance(x, Zoom)]
        self._primed, self._steps_seen = False, 0
        self.setup()

    def setup(self) -> None:
        """Build optimisers and further networks. The model is on its device by now."""
        self.optimizer = self.optimizer_for(self.model.parameters())

    @classmethod
    def defaults(cls, config: Config, spaces: Spaces) -> dict[str, Any]:
        """By dotted key, for settings that are `auto` or left out. They may follow the spaces, never the machine.

        Raise ConfigError here if the spaces or the model do not suit the algorithm.
        """
        return {
            "algo.rollout_steps": steps_for_batch(1024, config),
            "algo.epochs": 1,
            "algo.minibatch_size": 256,
            "algo.lr": 1e-3,
            "algo.max_grad_norm": 0.5,
            "algo.max_policy_lag": 1,
            "model.network": "plain",
            "model.hidden": [64, 64],
            "model.activation": "tanh",
            "model.grid_cnn": "small",
        }

    @classmethod
    def build_model(cls, config: Config, spaces: Spaces) -> Model:
        """The part that is published to the workers and used to act."""
        return ActorCritic(spaces, config.model)

    @classmethod
    def reward_scaler(cls, config: Config) -> RewardScaler:
        return RewardScaler(config.algo.gamma, config.algo.normalize_rewards)

    def learn_from(self, rollout: Rollout[Tensor], steps: int) -> Metrics | None:
        """What the runtime calls with each batch: `update`, after the preparations that every algorithm needs."""
        self._steps_seen = steps + rollout.rewards.numel()
        if not self._primed:
            for zoom in self._zooms:
                if (radius := zoom.search(rollout)) is not None:
                    return {"action_radius": radius}
            self.model.prime(rollout)
            self._primed = True
        return self.update(self.scale_rewards.without_outliers(rollout), steps)

    @abstractmethod
    def update(self, rollout: Rollout[Tensor], steps: int) -> Metrics | None:
        """Learn from one batch and return metrics, or only keep it and return None. `steps` came before it."""

    def gradient_step(self, *args: Any, **kwargs: Any) -> Terms:
        """Optional: loss, gradient and optimiser, as a function of tensors whose values never reach Python."""
        raise NotImplementedError

    def trial(self, rollout: Rollout[Tensor]) -> None:
        """Prove on a small blank batch that updates can run. The runtime then restores `state_dict()`."""
        self.update(rollout, 0)

    def take_warnings(self) -> list[Fault]:
        """What the user should be told about the data of the last update."""
        warnings = []
        for guard in self._guards:
            if outlier := guard.take_outlier():
                step = self._steps_seen - guard.clock + outlier.time
                field = guard.field if len(guard.usual) == 1 else f"{guard.field}[{outlier.element}]"
                warning = Fault(
                    "bad_data",
                    "gave an outlier",
                    f"{field} is {outlier.value:.6g} near step {step:,} of the run, far beyond its usual size",
                    who="an env",
                    env=outlier.env,
                    outcome="Such values are clipped, and learned in full if they recur. Later ones are not reported.",
                    advice="If it stands for a failure or a missing value, have the env raise an exception instead.",
                )
                warnings.append(warning)
        return warnings

    def buffer_bytes(self) -> int:
        """The memory that any replay may grow to."""
        return 0

    def optimizer_for(self, parameters: Iterable[nn.Parameter], betas: tuple[float, float] = ADAM) -> Optimizer:
        """Each of its steps tells the supervisor that the learner is alive."""
        return Optimizer(parameters, betas, self.settings.max_grad_norm, self._heartbeat, unit_rows(self))

    def scalar(self, value: float) -> Tensor:
        return torch.full((), value, device=self.device)

    def learning_rate(self, steps: int) -> float:
        left = max(0.0, 1 - steps / self.config.total_steps) if self.settings.lr_schedule == "linear" else 1.0
        return self.settings.lr * left


def steps_for_batch(batch: int, config: Config, least: int = 16) -> int:
    return max(batch // config.env.count, least)


def load_algorithm(config: Config) -> tuple[type[Algorithm[Any, Any]], Config]:
    """The class that `algo.name` names, and the config with `algo` in that class's terms."""
    name = config.algo.name
    found = references.load(BUILT_IN[name][0] if isinstance(name, str) and name in BUILT_IN else name)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise ConfigError(f"algo.name is {name}, which is no subclass of asyncrl.algorithms.Algorithm.")
    return found, config if type(config.algo) is found.Settings else validate_algo(config, found.Settings)
