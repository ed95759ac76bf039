"""Playing a journal back on a newly built env."""

import contextlib
import pickle
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncrl.envs.actions import ActionDecoder
from asyncrl.envs.build import seed_globals
from asyncrl.envs.calls import make_call
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.drivers.vector import VectorDriver
from asyncrl.envs.goals import Goals
from asyncrl.envs.hindsight import Hindsight
from asyncrl.envs.journal import Fingerprint, Life, Mark, Recording, Reset, restore_generators
from asyncrl.envs.local import EnvService, run_at_once
from asyncrl.envs.messages import EnvCall, EnvRules
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import Phase
from asyncrl.process.serve import notify
from asyncrl.rollout.data import Array, Shapes, allocate
from asyncrl.rollout.writer import OpenColumns, RolloutWriter
from asyncrl.vector.buffers import ObservationParts


class Reproducer(EnvService):
    #: Told where the env first behaved otherwise.
    on_difference: Callable[[str], None] = staticmethod(notify)

    def before_last_call(self) -> None:
        """The call that failed comes next."""
        notify(None)

    def repeat(self, journal: bytes, phase: Phase | None, whole_life: bool) -> None:
        """Raises whatever the env does. Without `whole_life`, only the episodes since the latest start are played."""
        recording: Recording = pickle.loads(journal)
        life = recording.life
        self.envs.seed_for = lambda index: life.seed or 0  # type: ignore[method-assign]
        self.envs.remembered = {call.key: call for call in life.calls}
        self._differed = False
        if not len(recording.checks) and not life.events and phase != Phase.CLOSE:
            self.before_last_call()
        if life.vector:
            self._repeat_vector(recording, phase)
        else:
            self._repeat_single(recording, phase, whole_life)
        if phase == Phase.CLOSE:
            self.before_last_call()
            self.close()

    def _repeat_single(self, recording: Recording, phase: Phase | None, whole_life: bool) -> None:
        life = recording.life
        start = 0 if whole_life else life.last_start() or 0
        first = recording.first if whole_life else life.events[start][0]
        for _, event in life.events[:start]:
            if isinstance(event, EnvCall):
                self.envs.remembered[event.key] = event
        env, rows = self._open_for_trainer(life, whole_life) if recording.decode else self.envs.open(life.envs.start)
        raw = ActionDecoder(env.spaces)
        decode = pickle.loads(recording.decode) if recording.decode else lambda row: raw(row[None])[0]

        script: list[tuple[int, int, Any]] = [(entry, 0, event) for entry, event in life.events[start:]]
        entries = recording.first + np.flatnonzero(~np.isnan(recording.checks[:, 0]))
        script = sorted(
            script + [(entry, 1, None) for entry in entries.tolist() if entry >= first], key=lambda x: x[:2]
        )
        ended, fingerprint = not whole_life, Fingerprint(rows)
        hindsight = Hindsight(env.spaces, lambda notice: None) if phase == Phase.GOAL else None
        for place, (entry, _, event) in enumerate(script):
            # A run resets an env as its episode ends, before any call. Others note their resets.
            if ended and (event is None or (isinstance(event, EnvCall) and recording.decode is None)):
                ended = self._reset(env, rows, Reset(None))
            is_last = place == len(script) - 1
            if is_last and (phase in (Phase.STEP, Phase.GOAL) or isinstance(event, Reset | EnvCall)):
                self.before_last_call()
            if event is None:
                row = entry - recording.first
                self._compare(fingerprint(), recording.checks[row], f"after {_moment(env.steps)}")
                outcome = self.envs.step(env, decode(recording.actions[row, 0]), rows)
                if hindsight:
                    run_at_once(hindsight.relabel(self.envs.caller(env.index), env.env, 0, rows, outcome, env.info))
                ended = any(outcome[1:])
            elif isinstance(event, Mark):
                if not whole_life:
                    restore_generators(env.innermost, event)
            elif isinstance(event, Reset):
                ended = self._reset(env, rows, event)
            else:
                self._call(env, event, must_work=is_last)
        if ended and phase == Phase.RESET:
            self.before_last_call()
            self._reset(env, rows, Reset(None))

    def _open_for_trainer(self, life: Life, whole_life: bool) -> tuple[CheckedEnv, list[Array]]:
        """An env of `make_vec` may have any spaces, and its first reset is among its events."""
        built = self.envs.build(life.envs.start)
        env = CheckedEnv(built, life.envs.start, None, ObservationParts(built.env.observation_space).spaces)
        rows = env.spaces.new_rows(1)
        if not whole_life:
            self._reset(env, rows, Reset(life.seed))
            for call in self.envs.remembered.values():
                self._call(env, call, must_work=False)
        return env, rows

    def _reset(self, env: CheckedEnv, rows: list[Array], reset: Reset) -> bool:
        if reset.global_seed is not None:
            seed_globals(reset.global_seed)
        options = {} if reset.options is None else {"options": pickle.loads(reset.options)}
        env.accept_reset(self.envs.call(Phase.RESET, env.index, env.env.reset, seed=reset.seed, **options), rows, 0)
        env.check_values(rows, 0)
        return False

    def _call(self, env: CheckedEnv, call: EnvCall, *, must_work: bool) -> None:
        """An error in an earlier call went to its caller, and the env played on."""
        with contextlib.nullcontext() if must_work else contextlib.suppress(Exception):
            self.envs.call(Phase.CALL, env.index, make_call, call, env.env)

    def _compare(self, found: Array, recorded: Array, moment: str) -> None:
        if not self._differed and not np.allclose(found, recorded, rtol=1e-5, atol=1e-8):
            self._differed = True
            self.on_difference(f"in its observation {moment}")

    def _repeat_vector(self, recording: Recording, phase: Phase | None) -> None:
        """Through the driver that a run uses, since that is where a vector's data is checked."""
        envs = recording.life.envs
        probe, _ = self.envs.open(envs.start)
        driver = _PlayedBackVector(self.envs, envs, probe.spaces, EnvRules(1, 1, 1, 0), lambda notice: None)
        driver.play(recording, self._compare, self.before_last_call, relabel=phase == Phase.GOAL)


class _PlayedBackVector(VectorDriver):
    """Its policy is the recording, and its first fault is raised."""

    def play(
        self, recording: Recording, compare: Callable[..., None], before_last_call: Callable[[], None], *, relabel: bool
    ) -> None:
        self.start(None)
        self._open(self._indices)
        self._recovery.down.clear()
        writer = _private_writer(self._spaces, len(self._indices), self.obs, relabel=relabel)
        self.attach(writer, self, lockstep=False)
        calls: defaultdict[int, deque[EnvCall]] = defaultdict(deque)
        for entry, event in recording.life.events:
            if isinstance(event, EnvCall):
                calls[entry - recording.first].append(event)
        for row, (self._next_actions, checks) in enumerate(zip(recording.actions, recording.checks, strict=True)):
            for call in calls.pop(row, ()):
                self._call_each(call)
            compare(self._fingerprint(), checks, f"after {row:,} steps of the vector")
            acting = np.flatnonzero(~self._resetting)
            writer.take_slot(range(len(self._indices)))
            writer.hand_in(acting[writer.rows()[acting] == writer.length])
            if row == len(recording.actions) - 1:
                before_last_call()
            self._step_all(acting)
        for call in calls.pop(len(recording.actions), ()):
            self._call_each(call)

    def pin(self, version: int | None) -> None:
        pass

    def act(self, obs: list[Array], state: Array, envs: Array) -> tuple[Array, Array, Array, int]:
        return self._next_actions[envs], state, state, 0

    def _report(self, envs: range, error: BaseException) -> range:
        raise error


def _private_writer(spaces: Spaces, count: int, obs: list[Array], *, relabel: bool) -> RolloutWriter:
    hindsight = Goals(spaces).row.itemsize if relabel else 0
    shapes = Shapes(spaces.obs_specs, len(spaces.choices) + spaces.continuous, 0, 0, {}, hindsight=hindsight)
    return RolloutWriter(OpenColumns(shapes, 1, count, np.zeros), allocate(shapes, 1, count), range(count), obs)


def _moment(steps: int) -> str:
    return f"step {steps:,} of an episode" if steps else "a reset"
