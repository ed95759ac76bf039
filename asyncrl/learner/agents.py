"""The learner of an env with several agents: an ordinary learner for each policy, in the one process."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncrl.agents.policies import Policies, PolicySpec
from asyncrl.agents.roster import has_agents
from asyncrl.agents.self_play import POOL_SIZE, RATING, RESULT_SIZE
from asyncrl.config import Config
from asyncrl.envs.spaces import Description, Spaces
from asyncrl.errors import ConfigError, Fault
from asyncrl.learner import loading
from asyncrl.learner.messages import Prepared, Updated
from asyncrl.learner.pool import SnapshotPool
from asyncrl.learner.progress import AGENT_RETURN, SELF_PLAY_RATING, Progress
from asyncrl.learner.saving import Saver, State
from asyncrl.policy.agents import policy_checkpoint
from asyncrl.policy.saved import read_tensors
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.rollout import Rollout, Shapes
from asyncrl.rollout.arena import Arena
from asyncrl.rollout.data import Array, allocate, gather, scatter
from asyncrl.seeds import Seeds
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.telemetry.infos import InfoTally

if TYPE_CHECKING:
    from asyncrl.learner.service import Learner

_EPISODES_WITHOUT_A_KEY = 10


class _Member:
    """One policy. Its columns wait here until it has one for each of its streams, which is its batch."""

    def __init__(self, spec: PolicySpec, learner: Learner, shapes: Shapes, config: Config, room: int) -> None:
        self.spec, self.learner = spec, learner
        self._batch = config.env.count * len(spec.agents)
        self._store = allocate(shapes, config.algo.rollout_steps, self._batch + room)
        self._free, self._waiting = list(range(self._batch + room)), list[int]()
        self.metrics: dict[str, float] = {}

    def batches(self, arrived: Rollout[Array]) -> list[Rollout[Array]]:
        """Take these columns, and return the batches that are now complete."""
        count, size = len(arrived.envs), self._batch
        if count == size and not self._waiting:
            return [arrived]
        places, self._free = self._free[:count], self._free[count:]
        scatter(arrived, self._store, places)
        self._waiting += places
        batches = []
        while len(self._waiting) >= size:
            places, self._waiting = self._waiting[:size], self._waiting[size:]
            batches.append(gather(self._store, places))
            self._free += places
        return batches


class AgentsLearner:
    """The policies' weights are published together, each under its name. An update is kept or undone whole."""

    def __init__(self, heartbeat: Heartbeat, new_learner: Callable[[Heartbeat], Learner]) -> None:
        self._heartbeat, self._new_learner = heartbeat, new_learner

    def prepare(
        self,
        config: Config,
        description: Description,
        seeds: Seeds,
        cores: int,
        checkpoint: Checkpoint | None,
        progress: Progress,
        source: Checkpoint | None,
    ) -> Prepared:
        self._policies = policies = Policies(description, config)
        config = config.filled(policies.defaults(config))
        source = None if checkpoint else source
        if not policies.self_play:  # a rating from before a resume would never move again
            progress = replace(progress, infos={k: x for k, x in progress.infos.items() if k != SELF_PLAY_RATING})
        if checkpoint:
            loading.require_spaces(Spaces(description), checkpoint, "the run being resumed")
        streams = config.env.count * sum(len(spec.agents) for spec in policies.learning)
        members, prepared = {}, dict[str, Prepared]()
        # One set of settings serves all, so `auto` follows the policy that has the most agents.
        for number, spec in enumerate(sorted(policies.learning, key=lambda spec: -len(spec.agents))):
            learner = self._new_learner(self._heartbeat)
            saved, start = (x and self._part_of(x, spec, resuming=x is checkpoint) for x in (checkpoint, source))
            try:
                own = learner.build(spec.config(config), spec.spaces, seeds.at(number), cores, saved, progress, start)
            except ConfigError as error:
                raise ConfigError(f"Policy {spec.name}: {error}") from None
            prepared[spec.name] = own = replace(own, shapes=replace(own.shapes, info=own.shapes.info + RESULT_SIZE))
            config = config if number else config.updated(own.settings)
            members[spec.name] = _Member(spec, learner, own.shapes, config, streams)
        self._members = [members[spec.name] for spec in policies.learning]
        self._progress, self._finished = progress, np.zeros(config.env.count, bool)
        self._infos = InfoTally(config.log.info_keys, config.log.info_sums, _EPISODES_WITHOUT_A_KEY, progress.infos)
        self._pool = SnapshotPool(read_tensors(checkpoint) if checkpoint else {}) if policies.self_play else None
        self.saver = Saver(self._heartbeat, {**description, "policies": self._record()}, self._state())

        weights = {name: (array.shape, array.dtype.name) for name, array in self._weights().items()}
        by_policy = tuple((prepared[spec.name].shapes, len(spec.agents)) for spec in policies.learning)
        shapes = Shapes([], 0, 0, 0, weights, policies=by_policy, snapshots=POOL_SIZE if policies.self_play else 0)
        first = next(iter(prepared.values()))
        model = first.model if len(prepared) == 1 else " ".join(f"[{name}] {x.model}" for name, x in prepared.items())
        parameters = sum(each.parameters for each in prepared.values())
        settings = first.settings | policies.settings()
        return Prepared(settings, shapes, first.device, model, parameters, progress, policies.summary())

    @property
    def learners(self) -> dict[str, Learner]:
        return {member.spec.name: member.learner for member in self._members}

    def attach(self, arena: Arena) -> int:
        self._arena = arena
        if self._pool is not None:
            self._pool.attach(arena.pool, self._weights())
        return arena.weights.publish(self._weights())

    def retune(self, values: dict[str, Any]) -> None:
        for member in self._members:
            member.learner.retune(values)

    def close(self) -> None:
        for member in self._members:
            member.learner.close()

    def update(self, columns: list[int]) -> Updated:
        arena, latest = self._arena, self._arena.weights.latest
        arrived = [gather(*part) for part in arena.by_policy(columns)]
        before = [member.learner.state for member in self._members]
        try:
            lags = self._learn(arrived)
        except BaseException:
            self._go_back(before)
            raise
        if isinstance(lags, Fault):
            self._go_back(before)
            return Updated(self._progress, latest, {}, lags)
        weights = self._weights()
        self._count(arrived, weights, updated=bool(lags))
        self.saver.note(self._state(), max((int(lag.max()) for lag in lags), default=0))
        warnings = [warning for member in self._members for warning in self._warnings_of(member)]
        warnings += self._infos.take_warnings()
        if not lags:
            return Updated(self._progress, latest, {}, warnings=warnings)
        news = [message for member in self._members for message in member.learner.take_news()]
        metrics = self._metrics(np.concatenate(lags, axis=None))
        return Updated(self._progress, arena.weights.publish(weights), metrics, news=news, warnings=warnings)

    def _learn(self, arrived: list[Rollout[Array]]) -> list[Array] | Fault:
        """Returns the policy lags of the batches that led to an update."""
        lags = []
        for member, columns in zip(self._members, arrived, strict=True):
            for batch in member.batches(columns):
                batch = replace(batch, episode_infos=batch.episode_infos[..., :-RESULT_SIZE])
                learned = member.learner.learn(batch, self._progress)
                if isinstance(learned, Fault):
                    return replace(learned, detail=f"in policy {member.spec.name}, {learned.detail}")
                if learned is not None:
                    member.metrics = learned
                    lags.append(self._arena.weights.latest - batch.versions)
        return lags

    def _go_back(self, states: list[dict[str, Any]]) -> None:
        for member, state in zip(self._members, states, strict=True):
            member.learner.go_back(state)

    def _count(self, arrived: list[Rollout[Array]], weights: dict[str, Array], *, updated: bool) -> None:
        progress = replace(self._progress, updates=self._progress.updates + updated)
        infos = []
        for member, batch in zip(self._members, arrived, strict=True):
            ended = (batch.terminated | batch.truncated) & (batch.episode_lengths > 0)
            envs, places = np.divmod(batch.envs[ended.nonzero()[1]], len(member.spec.agents))
            returns = batch.episode_returns[ended]
            self._finished[envs] = True
            progress.steps += ended.size
            progress.add_episodes(returns.tolist(), batch.episode_lengths[ended].tolist())
            names = self._policies.names_in(member.spec)
            progress.add_infos({AGENT_RETURN + names[i]: returns[places == i].tolist() for i in np.unique(places)})
            infos += batch.episode_infos[ended].tolist()
        progress.every_env_finished |= bool(self._finished.all())
        progress.add_infos(self._infos.count([row[:-RESULT_SIZE] for row in infos]))
        if self._pool is not None:
            self._pool.note((row[-RESULT_SIZE:] for row in infos), weights)
            if self._pool.games:
                progress.infos[SELF_PLAY_RATING] = [self._pool.rating]
        self._progress = progress

    def _metrics(self, lags: Array) -> dict[str, float]:
        """With several policies, the algorithm's own metrics go under each one's name."""
        metrics = {
            f"{member.spec.name}/{name}" if len(self._members) > 1 else name: value
            for member in self._members
            for name, value in member.metrics.items()
        }
        metrics |= {"policy_lag": float(lags.mean()), "policy_lag_max": float(lags.max())}
        for name, values in self._progress.infos.items():
            if name in self._infos.metrics or name.startswith(AGENT_RETURN):
                metrics[name] = fmean(values)
        if self._pool is not None and self._pool.games:
            metrics |= {SELF_PLAY_RATING: self._pool.rating, "rated_games": self._pool.games}
            metrics["snapshots"] = len(self._pool)
        return metrics

    def _warnings_of(self, member: _Member) -> list[Fault]:
        """An algorithm knows a stream only as an env of its own."""
        names, warnings = self._policies.names_in(member.spec), []
        for warning in member.learner.take_warnings():
            if warning.env is not None:
                env, place = divmod(warning.env, len(names))
                warning = replace(warning, env=env, detail=f"for agent {names[place]!r}, {warning.detail}")
            warnings.append(warning)
        return warnings

    def _weights(self) -> dict[str, Array]:
        return {RATING: np.zeros(1)} | {
            f"{member.spec.name}/{name}": array
            for member in self._members
            for name, array in member.learner.weights().items()
        }

    def _state(self) -> State:
        tensors = {
            f"policies/{member.spec.name}/{name}": tensor
            for member in self._members
            for name, tensor in member.learner.state.items()
        }
        return State(tensors if self._pool is None else tensors | self._pool.tensors(), self._progress)

    def _record(self) -> dict[str, Any]:
        """What loading one policy from a checkpoint needs to know."""
        return {
            spec.name: {
                "agents": self._policies.names_in(spec),
                "spaces": spec.spaces.description,
                "central": spec.central,
            }
            for spec in self._policies.learning
        }

    def _part_of(self, checkpoint: Checkpoint, spec: PolicySpec, *, resuming: bool) -> Checkpoint:
        if not has_agents(checkpoint.meta["spaces"]):
            return checkpoint
        saved = {name: policy["agents"] for name, policy in checkpoint.meta["spaces"]["policies"].items()}
        ours = {policy.name: self._policies.names_in(policy) for policy in self._policies.learning}
        if spec.name not in saved or (resuming and saved != ours):
            raise ConfigError(
                f"{checkpoint.path} holds the policies {saved}, and this run would have {ours}. Keep agents.policies "
                "and the agents in agents.fixed as they were, or start a new run."
            )
        return policy_checkpoint(checkpoint, spec.name)
