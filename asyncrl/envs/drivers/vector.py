"""The loop for an env's own vector form."""

from collections import Counter
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode

from asyncrl.envs.calls import make_vector_call, packed
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.drivers.base import Driver
from asyncrl.envs.infos import InfoReader
from asyncrl.envs.local import run_at_once
from asyncrl.envs.messages import Answers, EnvCall
from asyncrl.envs.observations import LARGEST
from asyncrl.envs.vector import Vector, info_of, row_of
from asyncrl.errors import BadData, Phase
from asyncrl.process.serve import fault_from
from asyncrl.rollout.data import Array

#: A vector that fails so many times, each within so many steps of being built, is split in two.
_SHORT_LIVES, _SHORT_LIFE_STEPS = 3, 50
#: One of more envs than this may never complete a step, so it is split at its first short life.
_LARGE_VECTOR = 32


class VectorDriver(Driver):
    """A vector fails as a whole, so one that keeps failing is split into smaller ones.

    Most vector envs spend the step after an episode's end on the reset. That step is no transition and is not
    stored, so each env fills its column at its own pace, and a slot takes whichever columns are full.
    """

    def start(self, first: tuple[CheckedEnv, list[Array]] | None) -> None:
        self._local.close()  # the first env, which is a vector of one
        count = len(self._indices)
        self._vectors: dict[range, Vector] = {}
        self._built_at: dict[range, int] = {}
        self._short_lives: Counter[range] = Counter()
        self._long_lived: set[range] = set()
        self._rounds = 0
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)
        self._resetting = np.zeros(count, bool)
        recipe = self._local.maker.recipe
        self._infos = [InfoReader(recipe.info_keys, recipe.info_sums) for _ in range(count)]
        self._raw = np.zeros((count, len(self._spaces.choices) + self._spaces.continuous), np.float32)
        self._recovery.down = {self._indices: 0.0}

    def fill(self) -> None:
        writer = self._writer
        while True:
            self._rebuild_due()
            acting = (self._up & ~self._resetting).nonzero()[0]
            if len(full := acting[writer.rows()[acting] == writer.length]):
                writer.hand_in(full)
                if not writer.room:
                    return
            if self._vectors:
                self._step_all(acting)
            else:
                self._recovery.wait()

    def _step_all(self, acting: Array) -> None:
        self._heartbeat.proceed(Phase.POLICY)
        self._rounds += 1
        if len(acting):
            self._raw[acting] = self._writer.act(acting, self._actor)
        actions, checks = self._decode(self._raw), self._fingerprint()
        for envs, vector in list(self._vectors.items()):
            part = self._positions(envs)
            self._journal.activate(envs.start)
            self._journal.record(part, self._raw[part], checks[part])
            try:
                self._step(vector, part, vector.batched(actions[part]))
            except BaseException as error:
                del self._vectors[envs]
                self._resetting[part] = False
                self._report(envs, error)
                if self._fails_too_often(envs):
                    self._local.discard(envs.start)
                    half = len(envs) // 2
                    self._recovery.down |= {envs[:half]: 0.0, envs[half:]: 0.0}
                else:
                    self._recovery.discard(envs, error)

    def _step(self, vector: Vector, part: slice, actions: Any) -> None:
        writer, resetting = self._writer, self._resetting[part]
        self._heartbeat.enter(Phase.STEP, step=int(self._lengths[part].max()) + 1)
        obs, rewards, terminated, truncated, info = vector.step(actions)
        stepped = ~resetting
        ended = (terminated | truncated) & stepped
        self._lengths[part] += stepped
        if not (usable := np.abs(rewards) <= LARGEST).all():
            i = int(usable.argmin())
            self._refuse(part.start + i, f"reward is {str(rewards[i]).replace('nan', 'NaN')}")
        self._returns[part] += rewards * stepped

        # First the observations that the steps led to, which for an ended episode is its final one.
        same_step, endings = vector.mode is AutoresetMode.SAME_STEP, ended.nonzero()[0].tolist()
        self._accept(vector, part, obs, info, final=ended, terminated=terminated & ended if endings else None)
        finals = {i: vector.ending(obs, info, i) for i in endings}
        if same_step:
            for i in endings:
                self._accept_final(part.start + i, *finals[i], terminated=terminated[i])
        if self._infos[0].summed:
            for i in stepped.nonzero()[0].tolist():
                self._infos[part.start + i].add(finals[i][1] if i in finals else info_of(info, i))
        if self._hindsight:
            for i in stepped.nonzero()[0].tolist():
                outcome, own_info = (
                    (rewards[i], terminated[i], ended[i]),
                    finals[i][1] if ended[i] else info_of(info, i),
                )
                call, position = self._local.caller(-1), part.start + i
                row = self._hindsight.relabel(call, vector.env, position, self.obs, outcome, own_info, i)
                writer.note_hindsight(position, run_at_once(row))
        for i in endings:
            position = part.start + i
            infos = self._infos[position].finish_episode(finals[i][1])
            writer.end_episode(position, terminated[i], self._returns[position], self._lengths[position], infos)
            self._returns[position] = self._lengths[position] = 0
        writer.commit(part.start + stepped.nonzero()[0], rewards[stepped])

        # Then the first observations of new episodes.
        starting = endings
        if vector.mode is AutoresetMode.NEXT_STEP:
            starting = resetting.nonzero()[0].tolist()
            resetting[:] = ended
        elif endings:
            if not same_step:
                self._heartbeat.enter(Phase.RESET)
                obs, fresh = vector.reset(options={"reset_mask": ended})
                if self._spaces.mask == "info":
                    masks = zip(ended, fresh["action_mask"], self.obs[-1][part], strict=True)
                    info = {"action_mask": [new if was_reset else old.copy() for was_reset, new, old in masks]}
            self._accept(vector, part, obs, info, final=np.zeros_like(ended))
        for i in starting:
            writer.start_episode(part.start + i)

    def _accept(
        self, vector: Vector, part: slice, obs: Any, info: Any, *, final: Array, terminated: Array | None = None
    ) -> None:
        """Put a vector's observations in `obs`, and check them. A `final` one needs no mask."""
        rows = [leaf[part] for leaf in self.obs]
        self._observations.write_all(obs, rows, terminated)
        if source := self._spaces.mask:
            masks = vector.action_masks() if vector.action_masks and source == "method" else None
            masks = (info if source == "info" else obs).get("action_mask") if masks is None else masks
            if masks is None and not final.all():
                raise BadData(f"{source}['action_mask'] is missing")
            for i in range(vector.count):
                unused = masks is None or (terminated is not None and terminated[i])
                self._write_mask(None if unused else row_of(masks, i), part.start + i, final=final[i])
        if problem := self._observations.first_non_finite(rows):
            self._refuse(part.start + problem[0], problem[1])

    def _accept_final(self, position: int, obs: Any, info: Any, *, terminated: bool) -> None:
        """The final observation of a vector that has reset in the same step. If terminated, only goals need it."""
        if terminated:
            if self._hindsight:
                self._writer.recall(position)  # in case it is invalid: the row holds the next episode's first
                self._observations.write_terminal(obs, self.obs, position)
            return
        self._observations.write(obs, self.obs, position)
        if source := self._spaces.mask:
            mask = None if source == "method" else (info if source == "info" else obs).get("action_mask")
            self._write_mask(mask, position, final=True)
        if problem := self._observations.first_non_finite([leaf[position : position + 1] for leaf in self.obs]):
            self._refuse(position, problem[1])

    def _write_mask(self, mask: Any, position: int, *, final: bool) -> None:
        self._observations.write_mask(self._blank[-1][0] if mask is None else mask, self.obs, position, final=final)

    def _call_each(self, call: EnvCall) -> Answers:
        answers: Answers = {}
        for envs, vector in self._vectors.items():
            self._journal.activate(envs.start)
            self._note_call(envs, call)
            try:
                results = self._local.call(Phase.CALL, -1, make_vector_call, call, vector.env, len(envs))
                answers |= zip(envs, map(packed, results), strict=True)
            except Exception as error:
                answers |= dict.fromkeys(envs, fault_from(error, self._heartbeat.read()))
        return answers

    def _open(self, envs: range) -> None:
        vector, (obs, info) = self._local.open_vector(envs)
        part = self._positions(envs)
        self._returns[part] = self._lengths[part] = 0
        for reader in self._infos[part]:
            reader.start_episode()
        try:
            self._accept(vector, part, obs, info, final=self._resetting[part])
        except BaseException:
            self._went_down(envs)
            raise
        self._vectors[envs], self._built_at[envs] = vector, self._rounds
        self._came_up(envs)

    def _fails_too_often(self, envs: range) -> bool:
        steps = self._rounds - self._built_at.pop(envs) - 1
        if steps >= _SHORT_LIFE_STEPS:
            self._long_lived.add(envs)
        # One that has worked well, or that cannot take a step, has met an outage and not bad luck.
        self._short_lives[envs] += steps > 0
        unlucky = len(envs) > _LARGE_VECTOR or self._short_lives[envs] >= _SHORT_LIVES
        return unlucky and len(envs) > 1 and envs not in self._long_lived

    def _refuse(self, position: int, problem: str) -> NoReturn:
        step = int(self._lengths[position])
        self._heartbeat.enter(self._heartbeat.read().phase, self._indices[position], step)
        raise BadData(f"at step {step} of its episode, {problem}")
