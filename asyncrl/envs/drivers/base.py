"""What every driver does: hold a worker's envs, keep them built, and fill slots with their steps."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncrl.envs.actions import ActionDecoder
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.hindsight import Hindsight
from asyncrl.envs.journal import Fingerprint
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.messages import Answers, EnvCall, EnvRules
from asyncrl.envs.observations import Observations
from asyncrl.envs.recovery import Recovery
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import Fault
from asyncrl.rollout.data import Array
from asyncrl.rollout.writer import Acting, Positions, RolloutWriter


class Driver(ABC):
    """An env's *position* counts from 0 within its worker; its *index* is unique in the run."""

    def __init__(
        self, local: LocalEnvs, indices: range, spaces: Spaces, rules: EnvRules, notify: Callable[[object], None]
    ) -> None:
        self._local, self._heartbeat, self._notify = local, local.heartbeat, notify
        self._indices, self._spaces, self.rules = indices, spaces, rules
        self._observations, self._decode = Observations(spaces), ActionDecoder(spaces)
        self._recovery = Recovery(local, len(indices), rules.restart_backoff_s, notify)
        #: Each env's newest observation.
        self.obs = spaces.new_rows(len(indices))
        self._journal, self._fingerprint = local.journal, Fingerprint(self.obs)
        local.allot(indices, len(spaces.choices) + spaces.continuous)
        self._blank = spaces.new_rows(1)
        self._up = np.zeros(len(indices), bool)
        self._attached = False
        self._hindsight: Hindsight | None = None

    @abstractmethod
    def start(self, first: tuple[CheckedEnv, list[Array]] | None) -> None:
        """`first` is the first env with its observation, if that was built to find out about the env."""

    def build(self, *, until_all_are_up: bool) -> None:
        """Try to build each env once, or again and again."""
        self._rebuild_due()
        while until_all_are_up and self._recovery.down:
            self._recovery.wait()
            self._rebuild_due()

    def attach(self, writer: RolloutWriter, actor: Acting, *, lockstep: bool) -> None:
        """`lockstep` makes each slot hold one column of every env, and the actions independent of timing."""
        self._writer, self._actor, self._lockstep, self._attached = writer, actor, lockstep, True
        self._hindsight = Hindsight(self._spaces, self._notify) if writer.relabels else None
        for position in np.flatnonzero(self._up).tolist():
            writer.start_stream(position)

    @abstractmethod
    def fill(self) -> None:
        """Step envs and hand in their columns, until the slot is full or only envs that are down are left.

        The column of an env that is down stays open, so that its successor can mark where the episode was cut.
        """

    def call(self, call: EnvCall) -> Answers:
        """Make the user's call on each env that is up. An error in it is that env's answer, and no fault."""
        answers: Answers = dict.fromkeys(self._indices) | self._call_each(call)
        if call.remember and not any(isinstance(answer, Fault) for answer in answers.values()):
            self._local.remembered.pop(call.key, None)
            self._local.remembered[call.key] = call
        return answers

    @abstractmethod
    def _call_each(self, call: EnvCall) -> Answers: ...

    def idle(self, channel: socket.socket) -> None:  # noqa: B027
        """Do any background work until the supervisor's next call arrives."""

    def stop(self) -> None:  # noqa: B027
        """End any background work, before the envs are closed."""

    def _open(self, envs: range) -> None:
        """Build these envs, put their first observations in `obs`, and call `_came_up`."""
        raise NotImplementedError

    def _act(self, which: Positions) -> Sequence[Any]:
        """These envs' next actions, which are in the journal before any env sees its own."""
        raw = self._writer.act(which, self._actor)
        self._journal.record(which, raw, self._fingerprint(which))
        return self._decode(raw)

    def _note_call(self, envs: range, call: EnvCall) -> None:
        if call.kind != "get_attr":
            self._journal.note(envs.start, call)

    def _rebuild_due(self) -> None:
        if self._recovery.down:
            self._recovery.rebuild_due(self._open, self._steps_taken)

    def _positions(self, envs: range) -> slice:
        return slice(envs.start - self._indices.start, envs.stop - self._indices.start)

    def _adopt(self, env: CheckedEnv, first_obs: list[Array]) -> None:
        env.require(self._spaces)
        for leaf, row in zip(self.obs, first_obs, strict=True):
            leaf[self._positions(env.indices)] = row
        self._came_up(env.indices)

    def _came_up(self, envs: range) -> None:
        for index in envs:
            self._up[position := index - self._indices.start] = True
            if self._attached:
                self._writer.start_stream(position)

    def _went_down(self, envs: range) -> None:
        """Whatever was wrong in their observations must not be found again."""
        positions = self._positions(envs)
        self._up[positions] = False
        if self._hindsight:
            self._hindsight.forget(range(positions.start, positions.stop))
        for leaf, blank in zip(self.obs, self._blank, strict=True):
            leaf[positions] = blank

    def _report(self, envs: range, error: BaseException) -> range:
        """These envs raised, in the call that the heartbeat shows."""
        self._went_down(envs)
        self._recovery.report(envs, self._recovery.describe(error), self._steps_taken(envs))
        return envs

    def _steps_taken(self, envs: range) -> int:
        return self._writer.steps_taken(envs.start - self._indices.start) if self._attached else 0
