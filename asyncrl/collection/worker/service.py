"""What the supervisor can ask of an env worker, in the order in which it does."""

import gc
import pickle
import socket

from asyncrl.agents.driver import AgentsDriver, PlainAgentsDriver
from asyncrl.agents.roster import has_agents
from asyncrl.agents.streams import AgentStreams
from asyncrl.collection.inference.client import InferenceClient, InferenceConnection
from asyncrl.collection.ledger import Slot
from asyncrl.collection.worker.messages import Assignment
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.drivers.base import Driver
from asyncrl.envs.drivers.plain import PlainDriver
from asyncrl.envs.drivers.vector import VectorDriver
from asyncrl.envs.infos import take_names
from asyncrl.envs.local import EnvService
from asyncrl.envs.messages import Answers, EnvCall, EnvProbe, EnvRules, EnvWarning, StepTiming
from asyncrl.envs.notices import forward_warnings
from asyncrl.envs.probe import time_steps
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import Phase
from asyncrl.process.serve import notify
from asyncrl.process.system import Segment
from asyncrl.rollout.arena import Arena
from asyncrl.rollout.data import Array
from asyncrl.rollout.writer import Acting, RolloutWriter

_ACTOR_STREAM = 1 << 20


class Worker(EnvService):
    _first: tuple[CheckedEnv, list[Array]] | None = None
    _driver: Driver | None = None

    def open_first(self, index: int) -> EnvProbe:
        """Build one env, to find out what it is like."""
        self._first = env, _ = self.envs.open(index)
        return EnvProbe(env.spaces.description, env.built.coroutine)

    def time_first(self) -> StepTiming:
        assert self._first is not None
        timing, self._first = time_steps(self.envs, *self._first)
        return timing

    def build(
        self, indices: range, probe: EnvProbe, rules: EnvRules, remembered: list[EnvCall], *, until_all_are_up: bool
    ) -> None:
        """Build the other envs. An env that fails is reported, and tried again later."""
        self._indices, self._spaces = indices, Spaces(probe.spaces)
        forward_warnings(lambda warning: notify(EnvWarning(warning)))
        self.envs.remembered = {call.key: call for call in remembered}
        if remembered and self._first:  # it was built without them
            self.envs.discard(indices.start)
            self._first = None
        driver = self._kind_of_driver(probe)(self.envs, indices, self._spaces, rules, notify)
        driver.start(self._first)
        self._driver, self._first = driver, None
        driver.build(until_all_are_up=until_all_are_up)

    def import_torch(self) -> None:
        """Only after the envs are built: some simulators must be loaded before it."""
        self.heartbeat.enter(Phase.BOOT)
        import torch

        import asyncrl.policy.actor  # noqa: F401

        torch.set_num_threads(1)

    def attach(self, segment: Segment, job: Assignment) -> None:
        assert self._driver is not None
        arena = job.arena.open(segment.map())
        self._actor: Acting | AgentStreams
        self._writer: RolloutWriter | AgentStreams
        if isinstance(self._driver, AgentsDriver):
            from asyncrl.collection.worker.agents import agent_streams

            self.heartbeat.enter(Phase.MODEL)
            seeds = self.envs.seeds.at(_ACTOR_STREAM)
            self._actor = self._writer = agent_streams(job, arena, self._indices, seeds, self.heartbeat)
            self._driver.attach_streams(self._writer, lockstep=job.lockstep)
        else:
            self._actor = self._make_actor(job, arena)
            self._writer = RolloutWriter(arena.open_columns, arena.rollouts, self._indices, self._driver.obs)
            self._driver.attach(self._writer, self._actor, lockstep=job.lockstep)
        gc.freeze()  # torch is here to stay, and every full collection would search it again

    def collect(self, slot: Slot, rules: EnvRules) -> set[str]:
        """Returns any names that it has found in the envs' infos."""
        assert self._driver is not None
        self._driver.rules = rules
        self._actor.pin(slot.version)
        self._writer.take_slot(slot.columns)
        try:
            self._driver.fill()
        finally:
            self._writer.take_slot(())
        return take_names()

    def call(self, call: EnvCall, rules: EnvRules) -> Answers:
        assert self._driver is not None
        self._driver.rules = rules
        return self._driver.call(call)

    def idle(self, channel: socket.socket) -> None:
        if self._driver is not None:
            self._driver.idle(channel)

    def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver is not None:
            driver.stop()
        super().close()

    def _kind_of_driver(self, probe: EnvProbe) -> type[Driver]:
        if probe.coroutine:
            from asyncrl.agents.coroutine_driver import CoroutineAgentsDriver  # asyncio is slow to import
            from asyncrl.envs.drivers.coroutine import CoroutineDriver

            return CoroutineAgentsDriver if has_agents(probe.spaces) else CoroutineDriver
        if has_agents(probe.spaces):
            return PlainAgentsDriver
        return VectorDriver if self.envs.maker.recipe.vector else PlainDriver

    def _make_actor(self, job: Assignment, arena: Arena) -> Acting:
        if job.central:
            connection = InferenceConnection(arena.inference, self.heartbeat)
            return InferenceClient(connection, arena.inference, self._indices.start)
        from asyncrl.policy.actor import Actor

        self.heartbeat.enter(Phase.MODEL)
        return Actor(pickle.loads(job.model), self._spaces, arena.weights, int(self.envs.seeds.at(_ACTOR_STREAM)))
