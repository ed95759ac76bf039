"""Building, calling and closing envs in this process, with the phase of each call on the heartbeat."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from asyncrl.envs.build import Built, EnvMaker, seed_globals
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.layers import ONE_OBJECT, innermost
from asyncrl.envs.simulators import Simulators
from asyncrl.envs.vector import Vector
from asyncrl.errors import ConfigError, Phase
from asyncrl.process.heartbeat import ENVS_ALIVE, Heartbeat
from asyncrl.process.serve import Service
from asyncrl.recipe import EnvRecipe
from asyncrl.rollout.data import Array
from asyncrl.seeds import Seeds

if TYPE_CHECKING:
    import asyncio


class LocalEnvs:
    """The envs of one process, by index. A vector env goes by the index of its first env."""

    def __init__(self, heartbeat: Heartbeat, recipe: EnvRecipe, seeds: Seeds) -> None:
        self.heartbeat, self.seeds = heartbeat, seeds
        self._loop: asyncio.AbstractEventLoop | None = None
        #: Each env that has to be closed, with how many envs it stands for and the id of the object inside it.
        self._alive: dict[int, tuple[Any, int, int]] = {}
        self._objects: set[int] = set()
        self._failures: Counter[int] = Counter()
        heartbeat.enter(Phase.BUILD)
        seed_globals(int(seeds))
        self.maker = EnvMaker(recipe)
        self.simulators = Simulators()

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
        return self._awaited(function(*args, **kwargs))

    def open(self, index: int) -> tuple[CheckedEnv, list[Array]]:
        """Build and reset an env. Returns it with a row that holds its first observation."""
        with self.simulators.building(index):
            built = self.adopt(index, self._create(index))
            awaited_before = self.heartbeat.awaiting
            result = self.call(Phase.RESET, index, built.env.reset, seed=self.seed_for(index))
        if self.heartbeat.awaiting is not awaited_before:
            built = replace(built, coroutine=True)
        env = CheckedEnv(built, index, result)
        rows = env.spaces.new_rows(1)
        env.accept_reset(result, rows, 0)
        env.check_values(rows, 0)
        return env, rows

    def build(self, index: int) -> Built:
        """Build an env, and leave its first reset to the caller."""
        with self.simulators.building(index):
            return self.adopt(index, self._create(index))

    def open_vector(self, envs: range) -> tuple[Vector, Any]:
        """Build and reset a vector env. Returns it with what that reset gave."""
        with self.simulators.building(envs.start):
            vector: Vector = self.call(Phase.BUILD, -1, self.maker.create_vector, envs.start, len(envs))
            self._keep(envs.start, vector.env, len(envs))
            # Halved: the envs count up from their seed, and some take no more than 31 bits.
            return vector, self.call(Phase.RESET, -1, vector.reset, seed=self.seed_for(envs.start) // 2)

    def adopt(self, index: int, env: Any) -> Built:
        """Take charge of what the maker created."""
        built = self.maker.finish(env)
        self._keep(index, built.env, 1)
        return built

    def release(self, index: int) -> Callable[[], Any]:
        """Forget an env, and return the call that closes it. The next env at that index gets another seed."""
        self._failures[index] += 1
        env, count, identity = self._alive.pop(index, (None, 0, 0))
        self._objects.discard(identity)
        self.heartbeat.cells[ENVS_ALIVE] -= count
        return getattr(env, "close", lambda: None)

    def discard(self, index: int) -> None:
        """Close an env that has failed, and end its processes. Raises NeedsFreshProcess if that is not possible."""
        with self.simulators.closing(index), contextlib.suppress(BaseException):  # a consequence of the fault
            self.call(Phase.CLOSE, index, self.release(index))

    def seed_for(self, index: int) -> int:
        return int(self.seeds.at(index, self._failures[index]))

    def reset(self, env: CheckedEnv, rows: list[Array], seed: int | None = None) -> None:
        env.accept_reset(self.call(Phase.RESET, env.index, env.env.reset, seed=seed), rows, 0)
        env.check_values(rows, 0)

    def step(self, env: CheckedEnv, action: Any, rows: list[Array]) -> tuple[float, bool, bool]:
        outcome = env.accept_step(self.raw_step(env, action), rows, 0)
        env.check_values(rows, 0)
        return outcome

    def raw_step(self, env: CheckedEnv, action: Any) -> Any:
        """What the env's `step` returns, unchecked."""
        self.heartbeat.enter(Phase.STEP, env.index, env.steps + 1)
        return self._awaited(env.env.step(action))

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

    def _keep(self, index: int, env: Any, count: int) -> None:
        if (identity := id(innermost(env))) in self._objects:
            raise ConfigError(ONE_OBJECT)
        self._objects.add(identity)
        self._alive[index] = env, count, identity
        self.heartbeat.cells[ENVS_ALIVE] += count

    def _awaited(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        self.heartbeat.awaiting = result
        return self.loop.run_until_complete(result)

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


class EnvService(Service):
    """A child that holds envs. The first call to it is `load`."""

    envs: LocalEnvs

    def load(self, recipe: EnvRecipe, seeds: Seeds) -> None:
        """Import the env's code."""
        self.envs = LocalEnvs(self.heartbeat, recipe, seeds)

    def close(self) -> None:
        if hasattr(self, "envs"):
            self.envs.close()
