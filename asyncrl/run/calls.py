"""The user's calls into a live run's envs."""

import asyncio
import pickle
import reprlib
from dataclasses import replace
from typing import Any, Literal

import cloudpickle

from asyncrl.envs.messages import Answers, EnvCall, Unsendable
from asyncrl.errors import CallFailed, ConfigError, Fault, NotRunning
from asyncrl.run.lifetime import Lifetime
from asyncrl.run.training import Training

_TICK_S = 0.05
#: A worker would go on from an observation and an episode that the env has left behind.
_WORKERS_OWN = ("reset", "step", "close")


class Calls:
    """They are made one at a time, so that every env gets them in the same order."""

    def __init__(self, training: Training, lifetime: Lifetime) -> None:
        self._training, self._lifetime = training, lifetime
        self._turn = asyncio.Lock()
        self._number = 0
        self._under_way: set[asyncio.Task[list[Any]]] = set()

    async def make(
        self,
        kind: Literal["call", "set_attr", "get_attr"],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        remember: bool,
    ) -> list[Any]:
        if not isinstance(name, str):
            raise ConfigError(f"Name the env's method or attribute with a string, and not {reprlib.repr(name)}.")
        if kind == "call" and name in _WORKERS_OWN:
            raise ConfigError(f"Only its worker may call an env's {name}(). Have step() truncate the episode.")
        try:
            call = EnvCall(kind, name, cloudpickle.dumps((args, kwargs)), remember)
        except Exception as error:
            raise ConfigError(f"The arguments of {name!r} cannot be sent to the envs: {error}") from None
        # It outlasts a caller that is cancelled. Otherwise only some envs would have it, and no rebuilt one.
        making = asyncio.create_task(self._make(call, _shown(kind, name, args, kwargs)))
        self._under_way.add(making)
        making.add_done_callback(self._forget)
        await asyncio.wait([making])
        return making.result()

    def _forget(self, making: asyncio.Task[list[Any]]) -> None:
        self._under_way.discard(making)
        if not making.cancelled():
            making.exception()  # or asyncio would log one that has no caller left

    async def _make(self, call: EnvCall, shown: str) -> list[Any]:
        training, events = self._training, self._training.context.events
        async with self._turn:
            answers = await self._while_live(call)
            if faults := [answer for _, answer in sorted(answers.items()) if isinstance(answer, Fault)]:
                fault = replace(faults[0], who="the env" if faults[0].who == "the run" else faults[0].who)
                # A vector env fails as a whole, also when the call has reached some of the envs inside it.
                split = len(faults) < len(answers) or (training.context.config.env.vector and bool(fault.traceback))
                if call.remember and split:
                    fault = replace(fault, outcome="Other envs may have taken it, so all are being rebuilt without it.")
                    events.warning(fault)
                    for worker in training.pool.status():
                        training.pool.replace_on_request(worker["id"])
                elif call.remember:
                    fault = replace(fault, outcome="It is not remembered.")
                raise CallFailed(fault.scrubbed(events.redact))
            if call.remember:
                await training.directory.store_calls(list(training.pool.remembered.values()))
                message = f"Every env got {events.redact(shown)}."
                events.emit("env_call", message, name=call.name, steps=training.learner.progress.steps)
        return [_result(call, env, x) if isinstance(x, bytes) else None for env, x in sorted(answers.items())]

    async def _while_live(self, call: EnvCall) -> Answers:
        async def once_started() -> Answers:
            while self._training.slots is None:
                await asyncio.sleep(_TICK_S)
            pool = self._training.pool
            self._number = max(self._number, pool.latest_remembered) + 1
            return await pool.call(replace(call, number=self._number))

        calling = asyncio.create_task(once_started())
        try:
            while not self._lifetime.ending:
                if (await asyncio.wait([calling], timeout=_TICK_S))[0]:
                    return calling.result()
            raise NotRunning(f"The run is {self._lifetime.state}.")
        finally:
            calling.cancel()


def _result(call: EnvCall, env: int, answer: bytes) -> Any:
    try:
        result = pickle.loads(answer)
    except Exception as error:  # such as an instance of a class that only the workers have imported
        result = Unsendable(str(error))
    if not isinstance(result, Unsendable):
        return result
    outcome = "The call itself has worked in every env, and is remembered." if call.remember else ""
    action, advice = f"cannot send back the result of {call.name!r}", "Have a method of the env return plain data."
    raise CallFailed(Fault("exception", action, result.reason, "the env", env=env, outcome=outcome, advice=advice))


def _shown(kind: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Text may be a secret, so only its presence is shown."""

    def brief(value: Any) -> str:
        return reprlib.repr(value) if isinstance(value, int | float | None) else f"<{type(value).__name__}>"

    if kind == "set_attr":
        return f"{name} = {brief(args[0])}"
    return f"{name}({', '.join([*map(brief, args), *(f'{key}={brief(value)}' for key, value in kwargs.items())])})"
