"""What the supervisor can ask of the learner."""

import contextlib
import math
import os
import signal
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from pydantic_core import PydanticSerializationError, to_jsonable_python

from asyncrl.agents.roster import has_agents
from asyncrl.algorithms import Algorithm, load_algorithm
from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.config import Config
from asyncrl.config.fields import AUTO
from asyncrl.config.schema import AgentsConfig
from asyncrl.envs.spaces import Description, Spaces
from asyncrl.errors import ConfigError, Fault, Phase
from asyncrl.learner import loading
from asyncrl.learner.agents import AgentsLearner
from asyncrl.learner.fast.stepper import Stepper, wants_stepper
from asyncrl.learner.messages import Prepared, Purpose, SaveTerms, Updated
from asyncrl.learner.progress import Progress
from asyncrl.learner.replays import ReplayKeeper
from asyncrl.learner.saving import Saver, State
from asyncrl.learner.threads import Threads
from asyncrl.models.precision import set_precision
from asyncrl.models.tensors import choose_device, to_tensor
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.process.serve import Service, notify
from asyncrl.process.system import Segment, keep_freed_memory, memory_limit
from asyncrl.rollout import Rollout, Shapes
from asyncrl.rollout.arena import ArenaPlan
from asyncrl.rollout.data import Array, allocate, gather
from asyncrl.seeds import Seeds
from asyncrl.storage import checkpoints
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.telemetry.infos import InfoTally

#: Below this many parameters, a second thread or a GPU costs more in overhead than it gains.
LARGE_MODEL = 100_000
_MOST_THREADS = 8
_LARGEST_TRIAL = 4096
_EPISODES_WITHOUT_A_KEY = 10


class Learner(Service):
    """Trains one policy. For an env with several agents it passes each call on to `AgentsLearner`, which has more."""

    _agents: AgentsLearner | None = None

    def __init__(self, heartbeat: Heartbeat) -> None:
        super().__init__(heartbeat)
        # A scheduler signals every process of a job, and this one has the last checkpoint to write.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        keep_freed_memory()
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # Adam's decaying averages would otherwise slow every step

    def prepare(
        self,
        config: Config,
        description: Description,
        seeds: Seeds,
        cores: int,
        path: Path | None,
        progress: Progress,
        source: Checkpoint | None = None,
    ) -> Prepared:
        """Build the algorithm, and prove it with an update that is undone.

        It is restored from `path` if there is one, and otherwise starts from the weights of any `source`.
        """
        self.heartbeat.enter(Phase.MODEL)
        checkpoint = checkpoints.read(path) if path else None
        if has_agents(description):
            self._agents = AgentsLearner(self.heartbeat, Learner)
            prepared = self._agents.prepare(config, description, seeds, cores, checkpoint, progress, source)
            self._saver = self._agents.saver
            return prepared
        if config.agents != AgentsConfig():
            raise ConfigError("The settings under `agents` are for PettingZoo envs, and this env has a single agent.")
        return self.build(config, Spaces(description), seeds, cores, checkpoint, progress, source)

    def build(
        self,
        config: Config,
        spaces: Spaces,
        seeds: Seeds,
        cores: int,
        checkpoint: Checkpoint | None,
        progress: Progress,
        source: Checkpoint | None,
    ) -> Prepared:
        """`prepare`, for one policy."""
        self.heartbeat.enter(Phase.MODEL)
        self._spaces = spaces
        if checkpoint:
            loading.require_spaces(spaces, checkpoint, "the run being resumed")
        elif source:
            loading.require_spaces(spaces, source, f"init_from, {source.path}")
        given = {key for key, value in config.algo if key in config.algo.model_fields_set and value != AUTO}
        kind, config = load_algorithm(config)
        defaults = Algorithm.defaults(config, spaces) | kind.defaults(config, spaces)
        config = config.filled(defaults)
        settings = _resolved(config, given)
        settings |= {key: config.get(key) for key in defaults if key.startswith("model.")}
        torch.manual_seed(int(Seeds(seeds.seed)))
        model = kind.build_model(config, spaces)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        self._device = choose_device(config.learner.device, large=parameters >= LARGE_MODEL)
        if config.deterministic and self._device.type != "cpu":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        self._algorithm = kind(config, spaces, model.to(self._device), self._stepped).eval()
        set_precision(self._algorithm, config.learner.precision)
        trained = sum(parameter.numel() for parameter in self._algorithm.parameters() if parameter.requires_grad)
        threaded = trained >= LARGE_MODEL and self._device.type == "cpu" and not config.deterministic
        self._threads = Threads(threads := min(cores, _MOST_THREADS) if threaded else 1)
        self._stepped_at: float | None = None
        self._check_memory()
        self._progress = progress
        self._finished = np.zeros(config.env.count, bool)
        patience = min(config.env.count, _EPISODES_WITHOUT_A_KEY)
        self._infos = InfoTally(config.log.info_keys, config.log.info_sums, patience, progress.infos)
        if checkpoint:
            loading.restore(self._algorithm, checkpoint)
        elif source:
            loading.inherit(self._algorithm, source)
        self._before: dict[str, torch.Tensor] = {}
        self._remember(self._algorithm.state_dict())
        self._saver = Saver(self.heartbeat, spaces.description, State(self._before, progress))
        weights = {name: (array.shape, array.dtype.name) for name, array in self.weights().items()}
        shapes = Shapes(
            spaces.obs_specs,
            model.action_size,
            model.behaviour_size,
            model.state_size,
            weights,
            len(self._infos.metrics),
            hindsight=goals.row.itemsize if (goals := self._algorithm.goals) else 0,
        )
        self.heartbeat.enter(Phase.UPDATE)
        self._algorithm.trial(self._on_device(_trial_batch(config, spaces, shapes)))
        self._undo()
        self._stepper = None
        if wants_stepper(self._algorithm):
            self._stepper = Stepper(self._algorithm, self._stepped, self._training_left, threads)
            self._algorithm.step = self._stepper
        self._began = time.monotonic(), self._progress.steps
        torch.manual_seed(int(seeds))
        return Prepared(settings, shapes, str(self._device), model.summary, parameters, self._progress)

    def restore_replays(self, run_dir: Path, steps: int, other_env: bool) -> None:
        """Read back any replay as it was at that step, and keep it saved from then on."""
        learners = self._agents.learners if self._agents else {"": self}
        if algorithms := {name: x._algorithm for name, x in learners.items() if isinstance(x._algorithm, OffPolicy)}:
            self._saver.replays = ReplayKeeper(algorithms, run_dir, steps)
            for notice in self._saver.replays.restore(self.heartbeat, other_env=other_env):
                notify(notice)

    def attach(self, segment: Segment, plan: ArenaPlan) -> int:
        self._arena = plan.open(segment.map())
        return self._agents.attach(self._arena) if self._agents else self._arena.weights.publish(self.weights())

    def retune(self, values: dict[str, Any]) -> None:
        if self._agents:
            return self._agents.retune(values)
        algorithm = self._algorithm
        algorithm.config = algorithm.config.updated(values)
        if self._stepper:
            self._stepper.retune(algorithm.settings, algorithm.config.algo)
        algorithm.settings = algorithm.config.algo
        return None

    def update(self, columns: list[int]) -> Updated:
        self.heartbeat.proceed(Phase.UPDATE)
        self._warn_of_replays()
        if self._agents:
            return self._agents.update(columns)
        batch = gather(self._arena.rollouts, columns)
        lags = self._arena.weights.latest - batch.versions
        if isinstance(metrics := self.learn(batch, self._progress), Fault):
            return Updated(self._progress, self._arena.weights.latest, {}, metrics)
        self._count(batch, updated=metrics is not None)
        self._saver.note(State(self._before, self._progress), int(lags.max()))
        warnings = self.take_warnings() + self._infos.take_warnings()
        if metrics is None:
            return Updated(self._progress, self._arena.weights.latest, {}, warnings=warnings)
        metrics |= {"policy_lag": float(lags.mean()), "policy_lag_max": float(lags.max())}
        recent = self._progress.infos
        metrics |= {name: fmean(recent[name]) for name in self._infos.metrics if name in recent}
        version = self._arena.weights.publish(self.weights())
        return Updated(self._progress, version, metrics, news=self.take_news(), warnings=warnings)

    def learn(self, batch: Rollout[Array], progress: Progress) -> dict[str, float] | Fault | None:
        """The update's metrics, None if the algorithm only stored the batch, or the fault for which it was undone."""
        self._progress, self._stepped_at = progress, None
        try:
            learned = self._algorithm.learn_from(self._on_device(batch), self._progress.steps)
            metrics = {
                name: float(x.item() if isinstance(x, torch.Tensor) else x) for name, x in (learned or {}).items()
            }
        except BaseException:
            self._undo()
            raise
        state = self._algorithm.state_dict(keep_vars=True)  # read afresh, as a module may have replaced a buffer
        wrong = [name for name, value in metrics.items() if not math.isfinite(value)] or self._non_finite(state)
        if wrong:
            self._undo()
            return Fault("non_finite", "got a NaN or an infinity", f"{', '.join(wrong[:5])}", phase=Phase.UPDATE)
        self._remember(state)
        return None if learned is None else metrics

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """The algorithm after its last finished update. Nothing changes these tensors."""
        return self._before

    def go_back(self, state: dict[str, torch.Tensor]) -> None:
        self._before = state
        self._undo()

    def take_warnings(self) -> list[Fault]:
        return self._algorithm.take_warnings()

    def take_news(self) -> list[str]:
        return self._stepper.take_news() if self._stepper else []

    def instruct(self, terms: SaveTerms) -> Fault | None:
        return self._saver.instruct(terms)

    def save(self, purpose: Purpose) -> tuple[Path, int] | Fault:
        saved = self._saver.save(purpose)
        self._warn_of_replays()
        return saved

    def close(self) -> None:
        if self._agents:
            self._agents.close()
        elif self._stepper:
            self._stepper.close()

    def _warn_of_replays(self) -> None:
        for warning in self._saver.replays.take_warnings() if self._saver.replays else ():
            notify(warning)

    def _stepped(self) -> None:
        """Called with each gradient step."""
        self.heartbeat.proceed(Phase.UPDATE)
        before, self._stepped_at = self._stepped_at, time.perf_counter()
        if before is not None:
            self._threads.note(self._stepped_at - before)
        if self._threads.count != torch.get_num_threads():
            torch.set_num_threads(self._threads.count)

    def _training_left(self) -> float:
        config, (since, first), steps = self._algorithm.config, self._began, self._progress.steps
        by_time = (config.max_time_s or math.inf) / (time.monotonic() - since) - 1
        return min(by_time, (config.total_steps - steps) / (steps - first)) if steps > first else 0.0

    def _on_device(self, batch: Rollout[Array]) -> Rollout[torch.Tensor]:
        return batch.map(lambda array: to_tensor(array, self._device))

    def _check_memory(self) -> None:
        if (needed := self._algorithm.buffer_bytes()) > (memory := memory_limit()):
            raise ConfigError(
                f"The replay would grow to {needed / 2**30:,.1f} GB, and there is {memory / 2**30:,.1f} GB of "
                "memory. Lower algo.replay_size or algo.replay_memory_mb."
            )

    def _undo(self) -> None:
        self._algorithm.eval().load_state_dict(self._before)

    @torch.no_grad()
    def _remember(self, state: dict[str, torch.Tensor]) -> None:
        self._before = {name: tensor.clone() for name, tensor in state.items()}

    @torch.no_grad()
    def _non_finite(self, state: dict[str, torch.Tensor]) -> list[str]:
        floats = {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}
        if torch.cat([x.to(self._device).flatten() for x in floats.values()]).sum().isfinite():
            return []
        # A buffer may hold infinities on purpose, as an attention mask does.
        return [name for name, x in floats.items() if (self._before[name].isfinite() & ~x.isfinite()).any()]

    def weights(self) -> dict[str, Array]:
        return {
            name.removeprefix("model."): tensor.cpu().numpy()
            for name, tensor in self._before.items()
            if name.startswith("model.")
        }

    def _count(self, batch: Rollout[Array], *, updated: bool) -> None:
        # An episode that a fault cut short arrives as a truncation with no length, and counts as no episode.
        ended = (batch.terminated | batch.truncated) & (batch.episode_lengths > 0)
        self._finished[batch.envs[ended.any(0)]] = True
        before = self._progress
        self._progress = replace(
            before,
            steps=before.steps + ended.size,
            updates=before.updates + updated,
            every_env_finished=before.every_env_finished or bool(self._finished.all()),
        )
        self._progress.add_episodes(batch.episode_returns[ended].tolist(), batch.episode_lengths[ended].tolist())
        self._progress.add_infos(self._infos.count(batch.episode_infos[ended].tolist()))


def _resolved(config: Config, given: set[str]) -> dict[str, Any]:
    """The algorithm's settings for the supervisor, which must not import the user's code to read an Enum among them."""
    settings = {}
    for key, value in config.algo:
        if key == "name":
            continue
        if value is None or type(value) in (bool, int, float, str):
            settings[f"algo.{key}"] = value
        elif key not in given:
            with contextlib.suppress(PydanticSerializationError):  # then the default of its class applies again
                settings[f"algo.{key}"] = to_jsonable_python(value)
    return settings


def _trial_batch(config: Config, spaces: Spaces, shapes: Shapes) -> Rollout[Array]:
    """About one minibatch of blank steps, with a truncation in it, so that every path of an update runs."""
    size = min(config.algo.minibatch_size, _LARGEST_TRIAL)
    steps = min(config.algo.rollout_steps, size)
    columns = min(size // steps, config.env.count)
    store = allocate(shapes, steps, columns)
    for obs, final, blank in zip(store.obs, store.final_obs, spaces.new_rows(1), strict=True):
        obs[:], final[:] = blank, blank
    store.truncated[0, 0] = True
    store.incarnations[:] = -1
    return gather(store, range(columns))
