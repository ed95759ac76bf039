"""Packing the streams of one worker's agents into the columns of their policies."""

from collections.abc import Sequence

import numpy as np

from asyncrl.agents.game import AgentState
from asyncrl.agents.policies import PolicySpec
from asyncrl.envs.actions import ActionDecoder
from asyncrl.rollout.arena import Arena
from asyncrl.rollout.data import Array
from asyncrl.rollout.writer import Acting, RolloutWriter


class PolicyColumns:
    """Each of the policy's agents has a stream in each env, and so a row in `obs` and an open column."""

    def __init__(self, number: int, spec: PolicySpec, arena: Arena, envs: range, actor: Acting) -> None:
        self.number, self.actor, self.decode = number, actor, ActionDecoder(spec.own)
        self.width = width = len(spec.agents)
        shared, streams = arena.policies[number], range(envs.start * width, envs.stop * width)
        self.obs = obs = spec.spaces.new_rows(len(streams))
        self.writer = RolloutWriter(shared.open_columns, shared.rollouts, streams, obs)
        if spec.shared:
            obs[0][:] = np.tile(np.arange(width), len(envs))
        end = spec.shared + len(spec.own.observation.leaves)
        self._own = obs[spec.shared : end] + obs[end + spec.central :]
        self._state = obs[end] if spec.central else None
        self._streams = np.array(streams)
        #: The memory of the streams that an earlier version is playing.
        self.opponent_memory = np.zeros((len(streams), shared.rollouts.state.shape[1]), np.float32)

    def observe(self, stream: int, agent: AgentState, state: Array | None) -> None:
        for leaf, row in zip(self._own, agent.rows, strict=True):
            leaf[stream] = row[0]
        if self._state is not None and state is not None:
            self._state[stream] = state

    def act_unrecorded(self, which: Array, actor: Acting) -> Array:
        obs = [leaf[which] for leaf in self.obs]
        raw, _, memory, _ = actor.act(obs, self.opponent_memory[which], self._streams[which])
        self.opponent_memory[which] = memory
        return raw

    def hand_in(self, places: Sequence[int]) -> int:
        """Move full columns to as many of these places as there are, and return how many were moved."""
        full = np.flatnonzero(self.writer.rows() == self.writer.length)
        if not len(full):
            return 0
        self.writer.take_slot(places)
        return len(self.writer.hand_in(full))
