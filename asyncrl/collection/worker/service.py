"""What the supervisor can ask of an env worker."""

from __future__ import annotations

import gc
import pickle
import socket

import numpy as np

from asyncrl.collection.inference.client import Acting, InferenceClient
from asyncrl.collection.worker.messages import Assignment, Collected
from asyncrl.envs.build import seed_globals
from asyncrl.envs.drivers.base import Collector
from asyncrl.envs.drivers.plain import Lockstep
from asyncrl.envs.drivers.vector import Vectored
from asyncrl.envs.local import EnvService, LocalEnvs
from asyncrl.envs.messages import EnvReport, EnvRules, StepTiming
from asyncrl.envs.probe import RandomPlay
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import Phase
from asyncrl.process.system import Segment
from asyncrl.recipe import EnvRecipe
from asyncrl.rollout.arena import Arena
from asyncrl.rollout.data import window
from asyncrl.seeds import Seeds

_PROBE_STEPS = 15
_PROBE_S = 0.1
_ACTOR_STREAM = 1 << 20


class Worker(EnvService):
    _collector: Collector | None = None

    def build(self, recipe: EnvRecipe, first: int, seeds: Seeds, incarnation: int) -> EnvReport:
        """Build the first env, and report what it is like."""
        self._host = LocalEnvs(self.heartbeat, recipe, seeds, incarnation)
        env, built, rows = self._host.open(first)
        self._envs, self._rows, self._coroutine = [env], [rows], built.coroutine
        return EnvReport(env.spaces.description, built.coroutine)

    def probe(self) -> StepTiming:
        """Time a few steps of the first env, then start it afresh."""
        env, rows = self._envs[0], self._rows[0]
        play = RandomPlay(self._host, env, rows, 0)
        while not play.step()[1] and sum(play.wall_s) < _PROBE_S:
            if len(play.wall_s) >= _PROBE_STEPS and all(play.cpu_s):  # Windows counts CPU time in ticks of 16 ms
                break
        seed_globals(int(self._host.seeds))
        self._host.reset(env, rows, self._host.seed_for(env.index, env.incarnation))
        return play.timing()

    def grow(self, envs: range, local: bool) -> None:
        """Build the other envs, and only then import torch: some simulators must be loaded before it."""
        self._vector = self._host.open_vector(envs) if self._host.maker.recipe.vector else None
        # Coroutine envs are built side by side, later.
        for index in () if self._coroutine or self._vector else envs[1:]:
            self.heartbeat.proceed(Phase.BUILD)
            env, _, rows = self._host.open(index)
            self._envs.append(env)
            self._rows.append(rows)
        if local:
            self.heartbeat.enter(Phase.BOOT)
            import torch

            import asyncrl.policy.actor  # noqa: F401

            torch.set_num_threads(1)

    def attach(self, segment: Segment, job: Assignment) -> None:
        spaces = Spaces(job.spaces)
        for env in self._envs:
            env.require(spaces)
        self._arena, self._width = job.arena.open(segment.map()), len(job.envs)
        self._actor = actor = self._make_actor(job, spaces, self._arena, int(self._host.seeds.at(_ACTOR_STREAM)))
        if self._vector:
            self._collector = Vectored(self._host, job, *self._vector, actor)
        elif self._coroutine:
            from asyncrl.envs.drivers.coroutine import InFlight

            self._collector = InFlight(self._host, job, self._envs[0], self._rows[0], actor)
        else:
            obs = [np.concatenate(rows) for rows in zip(*self._rows, strict=True)]
            self._collector = Lockstep(self.heartbeat, self._envs, obs, actor, job.arena.shapes.state)

    def opened(self) -> Collected:
        """Wait for envs that are built side by side."""
        assert self._collector is not None
        news = self._collector.news()
        gc.freeze()  # the envs and torch are here to stay, and every full collection would search them again
        return news

    def collect(self, first_column: int, version: int | None, rules: EnvRules) -> Collected:
        """Fill a slot, with that version of the weights or else the latest."""
        assert self._collector is not None
        self._actor.pin(version)
        self._collector.retune(rules)
        return self._collector.fill(window(self._arena.rollouts, first_column, self._width))

    def idle(self, channel: socket.socket) -> None:
        if self._collector is not None:
            self._collector.idle(channel)

    def close(self) -> None:
        collector, self._collector = self._collector, None
        if collector is not None:
            collector.stop()
        super().close()

    def _make_actor(self, job: Assignment, spaces: Spaces, arena: Arena, seed: int) -> Acting:
        if job.model is None:
            return InferenceClient(arena.buffers, job.envs.start, self.heartbeat)
        from asyncrl.policy.actor import Actor

        self.heartbeat.enter(Phase.MODEL)
        return Actor(pickle.loads(job.model), spaces, arena.weights, seed)
