"""Timing an env with random actions."""

import time
from dataclasses import replace
from statistics import median

import numpy as np
import psutil

from asyncrl.envs.actions import ActionDecoder, random_raw_action
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.messages import EnvFailed, StepTiming
from asyncrl.envs.recovery import NOT_AN_ENVS_FAULT
from asyncrl.process.serve import fault_from, notify
from asyncrl.rollout.data import Array

_TIMED_STEPS, _TIMED_S = 15, 0.1


def time_steps(
    local: LocalEnvs, env: CheckedEnv, rows: list[Array]
) -> tuple[StepTiming, tuple[CheckedEnv, list[Array]] | None]:
    """Time a few random steps. Returns the timing, and the env reset to its start, unless it has failed."""
    play = RandomPlay(local, env, rows, 0)
    try:
        while not play.step()[1] and sum(play.wall_s) < _TIMED_S:
            if len(play.wall_s) >= _TIMED_STEPS and all(play.cpu_s):  # Windows counts CPU time in ticks of 16 ms
                break
        seed = local.seed_for(env.index)
        local.reset(env, rows, seed, global_seed=seed)
    except NOT_AN_ENVS_FAULT:
        raise
    except BaseException as error:
        fault = replace(fault_from(error, local.heartbeat.read()), journal=local.journal.recording(env.index))
        notify(EnvFailed(fault, env.indices, 0))
        local.discard(env.index)
        return play.timing(), None
    return play.timing(), (env, rows)


class RandomPlay:
    """Steps one env at random, and keeps the times."""

    def __init__(self, local: LocalEnvs, env: CheckedEnv, rows: list[Array], seed: int) -> None:
        self._local, self._env, self._rows = local, env, rows
        self._decode, self._random = ActionDecoder(env.spaces), np.random.default_rng(seed)
        self.wall_s: list[float] = []
        self.cpu_s: list[float] = []
        self._switches = psutil.Process().num_ctx_switches()

    def step(self) -> tuple[float, bool]:
        """Returns the reward, and whether the episode has ended."""
        env, rows = self._env, self._rows
        mask = rows[-1][0] if env.spaces.mask else None
        raw = random_raw_action(env.spaces, mask, self._random)
        self._local.record(env, raw, rows)
        action = self._decode(raw)[0]
        cpu, wall = time.process_time(), time.perf_counter()
        try:
            result = self._local.raw_step(env, action)
        finally:
            self.wall_s.append(time.perf_counter() - wall)
            self.cpu_s.append(time.process_time() - cpu)
        reward, terminated, truncated = env.accept_step(result, rows, 0)
        env.check_values(rows, 0)
        return reward, terminated or truncated

    def timing(self) -> StepTiming:
        # Without the costliest step, which may have loaded something or caught a tick of a coarse clock.
        steps = sorted(zip(self.cpu_s, self.wall_s, strict=True))
        cpu_s, wall_s = map(sum, zip(*steps[:-1] or steps, strict=True))
        gave_way, was_pushed = np.subtract(psutil.Process().num_ctx_switches(), self._switches)
        only_crowded = was_pushed and gave_way < len(steps) / 2  # on a busy machine, computing also takes long
        return StepTiming(typical_s := median(self.wall_s), typical_s * (1 if only_crowded else min(1, cpu_s / wall_s)))
