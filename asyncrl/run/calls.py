"""The user's calls into a live run's envs."""

from __future__ import annotations

import asyncio
import pickle
import reprlib
from dataclasses import replace
from typing import Any, Literal

import cloudpickle

from asyncrl.envs.messages import Answers, EnvCall
from asyncrl.errors import CallFailed, Fault, NotRunning
from asyncrl.run.lifetime import Lifetime
from asyncrl.run.training import Training

_TICK_S = 0.05


class Calls:
    """They are made one at a time, so that every env gets them in the same order."""

    def __init__(self, training: Training, lifetime: Lifetime) -> None:
        self._training, self._lifetime = training, lifetime
        self._turn = asyncio.Lock()
        self._number = 0

    async def make(
        self,
        kind: Literal["call", "set_attr", "get_attr"],
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        remember: bool,
    ) -> list[Any]:
        training, events = self._training, self._training.context.events
        call = EnvCall(kind, name, cloudpickle.dumps((args, kwargs)), remember)
        async with self._turn:
            answers = await self._while_live(call)
            if fault := next((answer for answer in answers.values() if isinstance(answer, Fault)), None):
                who = "the env" if fault.who == "the run" else fault.who
                outcome = "Other envs may have taken the call. It is not remembered."
                raise CallFailed(replace(fault, who=who, outcome=outcome).scrubbed(events.redact))
            if remember:
                await training.directory.store_calls(list(training.pool.remembered.values()))
                shown = events.redact(_shown(kind, name, args, kwargs))
                events.emit("env_call", f"Every env got {shown}.", name=name, steps=training.learner.progress.steps)
        return [pickle.loads(answer) if isinstance(answer, bytes) else None for _, answer in sorted(answers.items())]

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


def _shown(kind: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Text may be a secret, so only its presence is shown."""

    def brief(value: Any) -> str:
        return reprlib.repr(value) if isinstance(value, int | float | None) else f"<{type(value).__name__}>"

    if kind == "set_attr":
        return f"{name} = {brief(args[0])}"
    return f"{name}({', '.join([*map(brief, args), *(f'{key}={brief(value)}' for key, value in kwargs.items())])})"
