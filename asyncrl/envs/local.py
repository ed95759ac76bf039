"""Building, calling and closing envs in this process, with the phase of each call on the heartbeat."""

import contextlib
import importlib
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import gymnasium

from asyncrl.agents.game import Game
from asyncrl.envs.build import Built, EnvMaker, seed_globals
from asyncrl.envs.calls import make_call, make_vector_call
from asyncrl.envs.checked import CheckedEnv
from asyncrl.envs.journal import Fingerprint, Journal, Reset
from asyncrl.envs.layers import ONE_OBJECT, innermost, is_pettingzoo
from asyncrl.envs.messages import EnvCall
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

#: Makes one call into an env under a phase's deadline: `await call(phase, function, *args)`.
Call = Callable[..., Awaitable[Any]]


class LocalEnvs:
    """The envs of one process, by index. A vector env goes by the index of its first env."""

    def __init__(self, heartbeat: Heartbeat, recipe: EnvRecipe, seeds: Seeds) -> None:
        self.heartbeat, self.seeds = heartbeat, seeds
        self._loop: asyncio.AbstractEventLoop | None = None
        #: Each env that has to be closed, with how many envs it stands for and the id of the object inside it.
        self._alive: dict[int, tuple[Any, int, int]] = {}
        self._objects: set[int] = set()
        self._releases: Counter[int] = Counter()
        assert heartbeat.journal_memory is not None
        self.journal = Journal(heartbeat.journal_memory)
        self.width: int | None = None
        #: The user's calls that each new env gets, by their key, oldest first.
        self.remembered: dict[tuple[str, str], EnvCall] = {}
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

    def caller(self, index: int) -> Call:
        """`call`, for code that coroutine envs share. It never waits, so that code can be `run_at_once`."""

        async def call(phase: Phase, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self.call(phase, index, function, *args, **kwargs)

        return call

    def open(self, index: int) -> tuple[CheckedEnv, list[Array]]:
        """Build and reset an env. Returns it with a row that holds its first observation."""

        async def call(phase: Phase, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self._create(index) if phase == Phase.BUILD else self.call(phase, index, function, *args, **kwargs)

        with self.simulators.building(index):
            env, rows = run_at_once(self.open_through(call, index))
        if self._reset_was_awaited:
            env.built = replace(env.built, coroutine=True)
        return env, rows

    async def open_through(self, call: Call, index: int) -> tuple[CheckedEnv, list[Array]]:
        """`open`, where `call` makes each call into the env."""
        seed = self._begin(range(index, index + 1))
        built = self.adopt(index, await call(Phase.BUILD, self.maker.create, index))
        result = await self._first_reset(call, built.env, seed, lambda each: make_call(each, built.env))
        env = (Game if is_pettingzoo(built.env) else CheckedEnv)(built, index, result)
        if self.width is None:
            self.allot(self.journal.envs, len(env.spaces.choices) + env.spaces.continuous)
        rows = env.spaces.new_rows(1)
        env.accept_reset(result, rows, 0)
        env.check_values(rows, 0)
        return env, rows

    def build(self, index: int) -> Built:
        """Build an env, and leave its first reset to the caller."""

        async def call(phase: Phase, *_: Any) -> Any:
            return self._create(index)

        with self.simulators.building(index):
            return run_at_once(self.build_through(call, index))

    async def build_through(self, call: Call, index: int) -> Built:
        seed = self._begin(range(index, index + 1))
        built = self.adopt(index, await call(Phase.BUILD, self.maker.create, index))
        # That reset may come with no seed. The env would then make a generator that no replay could know.
        if isinstance(inner := innermost(built.env), gymnasium.Env) and inner._np_random is None:
            gymnasium.Env.reset(inner, seed=seed)
        return built

    def open_vector(self, envs: range) -> tuple[Vector, Any]:
        """Build and reset a vector env. Returns it with what that reset gave."""
        # Halved: the envs count up from their seed, and some take no more than 31 bits.
        seed = self._begin(envs, vector=True) // 2
        with self.simulators.building(envs.start):
            vector: Vector = self.call(Phase.BUILD, -1, self.maker.create_vector, envs.start, len(envs))
            self._register(envs.start, vector.env, len(envs))
            first_reset = self._first_reset(
                self.caller(-1), vector, seed, lambda each: make_vector_call(each, vector.env, len(envs))
            )
            return vector, run_at_once(first_reset)

    def allot(self, envs: range, width: int | None) -> None:
        """Make room in the journal for these envs, whose raw actions have `width` numbers, if that is known."""
        self.width = width
        self.journal.allot(envs, width or 0)

    def _begin(self, envs: range, *, vector: bool = False) -> int:
        """Start the life of an env that is about to be built, and return its seed."""
        if envs.start not in self.journal.envs:
            self.allot(envs, self.width)
        seed = self.seed_for(envs.start)
        self.journal.begin(envs, seed, tuple(self.remembered.values()), vector=vector)
        seed_globals(seed)
        return seed

    async def _first_reset(self, call: Call, env: Any, seed: int, apply: Callable[[EnvCall], Any]) -> Any:
        """The remembered calls come before it, so that they hold in the first episode too."""
        too_early = []
        for each in list(self.remembered.values()):
            try:
                await call(Phase.CALL, apply, each)
            except Exception:  # it may need something that only a reset sets up
                too_early.append(each)
        awaited_before = self.heartbeat.awaiting
        result = await call(Phase.RESET, env.reset, seed=seed)
        self._reset_was_awaited = self.heartbeat.awaiting is not awaited_before
        for each in too_early:
            await call(Phase.CALL, apply, each)
        return await call(Phase.RESET, env.reset, seed=seed) if too_early else result

    def adopt(self, index: int, env: Any) -> Built:
        """Take charge of what the maker created."""
        built = self.maker.finish(env)
        self._register(index, built.env, 1)
        return built

    def release(self, index: int) -> Callable[[], Any]:
        """Forget an env, and return the call that closes it. The next env at that index gets another seed."""
        self._releases[index] += 1
        env, count, identity = self._alive.pop(index, (None, 0, 0))
        self._objects.discard(identity)
        self.heartbeat.cells[ENVS_ALIVE] -= count
        return getattr(env, "close", lambda: None)

    def discard(self, index: int) -> None:
        """Close an env that has failed, and end its processes. Raises NeedsFreshProcess if that is not possible."""
        with self.simulators.closing(index), contextlib.suppress(BaseException):  # a consequence of the fault
            self.call(Phase.CLOSE, index, self.release(index))

    def seed_for(self, index: int) -> int:
        return int(self.seeds.at(index, self._releases[index]))

    def reset(
        self, env: CheckedEnv, rows: list[Array], seed: int | None = None, global_seed: int | None = None
    ) -> None:
        """`global_seed` is for the process-wide generators."""
        if global_seed is not None:
            seed_globals(global_seed)
        if seed is None:
            self.journal.mark(env.index, env.innermost, always=True)
        self.journal.note(env.index, Reset(seed, None, global_seed))
        env.accept_reset(self.call(Phase.RESET, env.index, env.env.reset, seed=seed), rows, 0)
        env.check_values(rows, 0)

    def record(self, env: CheckedEnv, raw: Array, rows: list[Array]) -> None:
        """Put the raw action [1, A] of the next `step` in the journal."""
        position = env.index - self.journal.envs.start
        self.journal.record(slice(position, position + 1), raw, Fingerprint(rows)())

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

    def _register(self, index: int, env: Any, count: int) -> None:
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


def run_at_once[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never has to wait, with no event loop: a plain env may run one of its own."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    raise AssertionError("it waited")


class EnvService(Service):
    """A child that holds envs. The first call to it is `load`."""

    envs: LocalEnvs

    def load(self, recipe: EnvRecipe, seeds: Seeds) -> None:
        """Import the env's code."""
        self.envs = LocalEnvs(self.heartbeat, recipe, seeds)

    def close(self) -> None:
        if hasattr(self, "envs"):
            self.envs.close()
