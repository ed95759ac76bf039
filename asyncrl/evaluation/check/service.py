"""Trying an env with random actions, for `asyncrl check`."""

import contextlib
import hashlib
import time
from statistics import fmean, median
from typing import Any

import psutil

from asyncrl.agents.roster import has_agents
from asyncrl.envs.actions import all_bounded
from asyncrl.envs.layers import ONE_OBJECT, innermost
from asyncrl.envs.local import EnvService
from asyncrl.envs.probe import RandomPlay
from asyncrl.errors import ConfigError
from asyncrl.evaluation.check.messages import Findings
from asyncrl.recipe import EnvRecipe
from asyncrl.seeds import Seeds

_REPEAT_STEPS = 50
_SEED = 1


class Checker(EnvService):
    def examine(self, recipe: EnvRecipe, steps: int, seconds: float) -> Findings:
        """Raises the env's first fault. It stops after `steps`, or after about `seconds` if the env is slow."""
        started = time.perf_counter()
        self.load(recipe, Seeds(_SEED))
        env, rows = self.envs.open(0)
        built = env.built
        self._env, self._rows = env, rows
        start_s, self._reset_s = time.perf_counter() - started, list[float]()

        first = self._fingerprint(_REPEAT_STEPS, seconds / 6, global_seed=0)
        seeding = "repeats"
        if self._fingerprint(len(first) - 1, None, global_seed=1) != first:
            seeding = "global" if self._fingerprint(len(first) - 1, None, global_seed=0) == first else "differs"

        play, give_up = RandomPlay(self.envs, env, rows, _SEED), time.perf_counter() + seconds / 2
        self._reset(None)
        memory_before, rewards, episodes, outside = _memory_mb(), set(), [], set()
        while len(play.wall_s) < steps and (not play.wall_s or time.perf_counter() < give_up):
            reward, ended = play.step()
            rewards.add(reward)
            leaves = zip(env.spaces.observation.leaves, rows, strict=False)
            outside |= {leaf.name for leaf, row in leaves if ((row < leaf.low) | (row > leaf.high)).any()}
            if ended:
                episodes.append((env.total_reward, env.steps))
                self._reset(None)
        return Findings(
            spaces=env.spaces.summary(),
            bounded_actions=all_bounded(env.spaces),
            coroutine=built.coroutine,
            seeding=seeding,
            steps=len(play.wall_s),
            episodes=len(episodes),
            return_mean=fmean(total for total, _ in episodes) if episodes else None,
            length_mean=fmean(length for _, length in episodes) if episodes else None,
            has_time_limit=built.has_limit,
            constant_reward=rewards.pop() if len(rewards) == 1 else None,
            outside_bounds=sorted(outside),
            timing=play.timing(),
            slowest_step_s=max(play.wall_s),
            reset_s=median(self._reset_s),
            slowest_reset_s=max(self._reset_s),
            start_s=start_s,
            memory_mb=_memory_mb(),
            memory_growth_mb=_memory_mb() - memory_before,
            agents=env.spaces.description if has_agents(env.spaces.description) else None,
        )

    def refuse_one_object(self) -> None:
        """Close the env and build it again. A worker with several envs needs a new object each time."""
        first = innermost(self._env.env)
        self.close()
        try:
            second = innermost(self.envs.open(0)[0].env)
        except Exception:  # an env that allows one for each process can still have a worker to itself
            return
        if second is first:
            raise ConfigError(ONE_OBJECT)

    def _reset(self, seed: int | None, global_seed: int | None = None) -> None:
        started = time.perf_counter()
        self.envs.reset(self._env, self._rows, seed, global_seed)
        self._reset_s.append(time.perf_counter() - started)

    def _fingerprint(self, steps: int, seconds: float | None, global_seed: int) -> list[Any]:
        """What the env returns from one seed and one sequence of actions."""
        self._reset(_SEED, global_seed)
        play = RandomPlay(self.envs, self._env, self._rows, _SEED)
        seen: list[Any] = [self._digest()]
        while len(seen) <= steps and (seconds is None or sum(play.wall_s) < seconds):
            reward, ended = play.step()
            seen.append((reward, ended, self._digest()))
            if ended:
                break
        return seen

    def _digest(self) -> bytes:
        return hashlib.sha256(b"".join(row.tobytes() for row in self._rows)).digest()


def _memory_mb() -> float:
    me = psutil.Process()
    total = me.memory_info().rss
    for process in me.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**20
