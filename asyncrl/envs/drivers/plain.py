"""The loop for plain envs: one call to the policy, then one step of each."""

import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from asyncrl.envs.calls import make_call, packed
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.drivers.base import Driver
from asyncrl.envs.layers import is_gymnasiums_own
from asyncrl.envs.local import run_at_once
from asyncrl.envs.messages import Answers, EnvCall
from asyncrl.errors import Phase
from asyncrl.process.heartbeat import ENV, STEP
from asyncrl.process.serve import fault_from
from asyncrl.rollout.data import Array
from asyncrl.rollout.writer import ALL, Positions

#: A step that takes this long is committed by itself, so that a crash in the next env does not lose it.
_SLOW_STEP_S = 0.001


class PlainDriver(Driver):
    def start(self, first: tuple[CheckedEnv, list[Array]] | None) -> None:
        self._envs: dict[int, CheckedEnv] = {}
        self._slow = False
        # Gymnasium's own envs step up to a third faster on a Python int than on a NumPy one.
        self._wants_ints = self._spaces.action.description["kind"] == "Discrete"
        if first:
            self._take(*first)
        self._recovery.down = {range(index, index + 1): 0.0 for index in self._indices[bool(first) :]}

    def fill(self) -> None:
        writer, down = self._writer, self._recovery.down
        while True:
            self._rebuild_due()
            rows = writer.rows()
            if (ready := self._up & (rows < writer.length)).any():
                # Those that a fault has set back catch up first, so that all of them share one call to the policy.
                row = int(rows[ready].min())
                behind = np.flatnonzero(ready & (rows == row)).tolist()
                together = len(behind) == len(rows)
                if together:
                    self._journal.align()
                for _ in range(writer.length - row if together else 1):
                    self._step_all(behind)
                    if down:
                        break
            elif not self._up.any() or (self._lockstep and down):
                self._recovery.wait()
            else:
                writer.hand_in(np.flatnonzero(self._up))
                return

    def _step_all(self, positions: list[int]) -> None:
        self._heartbeat.proceed(Phase.POLICY)
        actions = self._act(self._selection(positions))
        if self._wants_ints:
            actions = actions.tolist()  # type: ignore[attr-defined]
        started = time.perf_counter()
        if self._slow:
            ended = [end for i, action in zip(positions, actions, strict=True) for end in self._step([i], [action])]
        else:
            ended = self._step(positions, actions)
        # After all the steps either way, or timing would decide which env draws first from a global generator.
        for position in ended:
            if self._envs[position].goes_on:
                self._writer.start_episode(position)
            else:
                self._reset(self._envs[position], position)
        self._slow = time.perf_counter() - started > _SLOW_STEP_S * len(positions)

    def _step(self, positions: list[int], actions: Sequence[Any]) -> list[int]:
        """Step these envs, commit the steps that were sound, and return the envs whose episodes ended."""
        heartbeat, cells, envs, obs = self._heartbeat, self._heartbeat.cells, self._envs, self.obs
        rewards: dict[int, float] = {}
        ended: dict[int, bool] = {}
        failed: dict[range, BaseException] = {}
        heartbeat.enter(Phase.STEP)
        for position, action in zip(positions, actions):  # noqa: B905
            env = envs[position]
            cells[ENV] = env.index  # which also restarts the deadline
            cells[STEP] = env.steps + 1
            try:
                rewards[position], terminated, truncated = env.accept_step(env.env.step(action), obs, position)
            except BaseException as error:
                failed[self._report(env.indices, error)] = error
                continue
            if terminated or truncated:
                ended[position] = terminated
        while problem := self._observations.first_non_finite(obs):
            position, env = problem[0], envs[problem[0]]
            heartbeat.enter(Phase.STEP, env.index, env.steps)
            refusal = env.bad_data(problem[1])
            failed[self._report(env.indices, refusal)] = refusal
            del rewards[position]
            ended.pop(position, None)
        for position in [*rewards] if self._hindsight else ():
            outcome = rewards[position], ended.get(position, False), position in ended
            try:
                self._relabel(envs[position], position, outcome)
            except BaseException as error:
                failed[self._report(envs[position].indices, error)] = error
                del rewards[position]
                ended.pop(position, None)
        for position, terminated in ended.items():
            self._writer.end_episode(position, terminated, *envs[position].outcome())
        if rewards:
            self._writer.commit(self._selection(rewards), [*rewards.values()])
        # Only now that the others' steps are safe: closing a broken env may hang, or cost the process.
        for indices, cause in failed.items():
            self._recovery.discard(indices, cause)
        return [*ended]

    def _relabel(self, env: CheckedEnv, position: int, outcome: tuple[float, bool, bool]) -> None:
        assert self._hindsight is not None
        row = self._hindsight.relabel(self._local.caller(env.index), env.env, position, self.obs, outcome, env.info)
        self._writer.note_hindsight(position, run_at_once(row))

    def _reset(self, env: CheckedEnv, position: int) -> None:
        self._journal.mark(env.index, env.innermost)
        self._heartbeat.enter(Phase.RESET, env.index)
        try:
            env.accept_reset(env.env.reset(seed=None), self.obs, position)
            env.check_values(self.obs, position)
        except BaseException as error:
            self._recovery.discard(self._report(env.indices, error), error)
        else:
            self._writer.start_episode(position)

    def _call_each(self, call: EnvCall) -> Answers:
        answers: Answers = {}
        for env in (env for position, env in self._envs.items() if self._up[position]):
            self._note_call(env.indices, call)
            try:
                answers[env.index] = packed(self._local.call(Phase.CALL, env.index, make_call, call, env.env))
            except Exception as error:
                answers[env.index] = fault_from(error, self._heartbeat.read())
        return answers

    def _open(self, envs: range) -> None:
        self._envs.pop(envs.start - self._indices.start, None)
        self._take(*self._local.open(envs.start))

    def _take(self, env: CheckedEnv, first_obs: list[Array]) -> None:
        env.use_shaping()
        self._adopt(env, first_obs)
        self._wants_ints &= is_gymnasiums_own(env.env)
        self._envs[env.index - self._indices.start] = env

    def _selection(self, positions: Collection[int]) -> Positions:
        """Of envs that are at one row."""
        if len(positions) == len(self._indices):
            return ALL
        first, *others = positions
        return np.array([first, *others]) if others else slice(first, first + 1)
