"""Building, driving and closing envs in this process, with the phase of each call on the heartbeat."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from asyncrl.envs.build import Built, EnvMaker, seed_globals
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.vector import Vector
from asyncrl.errors import Phase
from asyncrl.process.heartbeat import ENVS_ALIVE, Heartbeat
from asyncrl.process.serve import Service
from asyncrl.recipe import EnvRecipe
from asyncrl.rollout.data import Array
from asyncrl.seeds import Seeds

if TYPE_CHECKING:
    import asyncio


class LocalEnvs:
    def __init__(self, heartbeat: Heartbeat, recipe: EnvRecipe, seeds: Seeds, incarnation: int) -> None:
        self.heartbeat, self.seeds, self.incarnation = heartbeat, seeds, incarnation
        self._loop: asyncio.AbstractEventLoop | None = None
        self._alive: dict[int, Built] = {}
        heartbeat.enter(Phase.BUILD)
        seed_globals(int(seeds))
        self.maker = EnvMaker(recipe)

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Made only for envs that need it, and running only while they do: a plain env may run a loop of its own."""
        if self._loop is None:
            import asyncio

            # With many envs in flight, the loop's own timers and callbacks are a third of the work.
            self._loop = importlib.import_module("uvloop" if find_spec("uvloop") else "asyncio").new_event_loop()
            asyncio.set_event_loop(self._loop)
        return self._loop

    def call(self, phase: Phase, index: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make one call into an env under that phase's deadline, and wait for it if it is a coroutine."""
        self.heartbeat.enter(phase, index)
        result = function(*args, **kwargs)
        if not inspect.isawaitable(result):
            return result
        self.heartbeat.awaiting = result
        return self.loop.run_until_complete(result)

    def open(self, index: int) -> tuple[CheckedEnv, Built, list[Array]]:
        """Build and reset an env. Returns it with a row that holds its first observation."""
        built = self.adopt(index, self._create(index))
        awaited_before = self.heartbeat.awaiting
        result = self.call(Phase.RESET, index, built.env.reset, seed=self.seed_for(index, self.incarnation))
        built = replace(built, coroutine=built.coroutine or self.heartbeat.awaiting is not awaited_before)
        env = CheckedEnv(built, index, self.incarnation, result)
        rows = env.spaces.new_rows(1)
        env.accept_reset(result, rows, 0)
        env.check_values(rows, 0)
        return env, built, rows

    def open_vector(self, envs: range) -> tuple[Vector, Any]:
        """Replace the first env by a vector of them all. Returns it with what its first reset gave."""
        self.close()
        vector: Vector = self.call(Phase.BUILD, -1, self.maker.create_vector, envs.start, len(envs))
        self._alive[envs.start] = Built(vector, False, None, False)
        self.heartbeat.cells[ENVS_ALIVE] = len(envs)
        # Halved: the envs count up from their seed, and some take no more than 31 bits.
        return vector, self.call(
            Phase.RESET, -1, vector.env.reset, seed=self.seed_for(envs.start, self.incarnation) // 2
        )

    def _create(self, index: int) -> Any:
        """A coroutine env is built inside the running loop, which an aiohttp session, for one, insists on."""

        async def in_loop() -> Any:
            env = self.maker.create(index)
            return await env if inspect.isawaitable(env) else env

        if not self.maker.known_coroutine:
            try:
                return self.call(Phase.BUILD, index, self.maker.create, index)
            except RuntimeError as error:  # a factory does not show what it builds
                if "no running event loop" not in str(error):
                    raise
        return self.call(Phase.BUILD, index, in_loop)

    def adopt(self, index: int, env: Any) -> Built:
        self._alive[index] = built = self.maker.finish(env)
        self.heartbeat.cells[ENVS_ALIVE] = len(self._alive)
        return built

    def release(self, index: int) -> Callable[[], Any]:
        """Forget an env, and return the call that closes it."""
        built = self._alive.pop(index, None)
        self.heartbeat.cells[ENVS_ALIVE] = len(self._alive)
        return getattr(built and built.env, "close", lambda: None)

    def seed_for(self, index: int, incarnation: int) -> int:
        return int(self.seeds.at(index, incarnation))

    def reset(self, env: CheckedEnv, rows: list[Array], seed: int | None = None) -> None:
        env.accept_reset(self.call(Phase.RESET, env.index, env.env.reset, seed=seed), rows, 0)
        env.check_values(rows, 0)

    def step(self, env: CheckedEnv, action: Any, rows: list[Array]) -> tuple[float, bool, bool]:
        outcome = env.accept_step(self.call(Phase.STEP, env.index, env.env.step, action), rows, 0)
        env.check_values(rows, 0)
        return outcome

    def close(self) -> None:
        """Close every env, even if some raise; then raise the first such error."""
        errors: list[tuple[int, Exception]] = []
        for index in list(self._alive):
            try:
                self.call(Phase.CLOSE, index, self.release(index))
            except Exception as error:
                errors.append((index, error))
        if errors:
            self.heartbeat.enter(Phase.CLOSE, errors[0][0])
            raise errors[0][1]


class EnvService(Service):
    """A child that holds envs, once its first call has made `_host`."""

    _host: LocalEnvs

    def close(self) -> None:
        if hasattr(self, "_host"):
            self._host.close()
