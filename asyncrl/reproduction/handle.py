"""Repeating a stored fault, under supervision or in a debugger, and saying what came of it."""

import asyncio
import contextlib
import pickle
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from asyncrl.config.secrets import Redactor
from asyncrl.config.validate import validate
from asyncrl.context import Context, SetOnce
from asyncrl.envs.journal import Recording
from asyncrl.envs.supervised import EnvProcess
from asyncrl.errors import ConfigError, Fault
from asyncrl.evaluation.standalone import serve_alone
from asyncrl.process.child import Child
from asyncrl.storage import faults
from asyncrl.telemetry.events import Event
from asyncrl.units import plural

if TYPE_CHECKING:
    from asyncrl.reproduction.service import Reproducer


class _ReproducerHandle(EnvProcess["Reproducer"]):
    """Makes one attempt. `outcome` holds the fault that ended it, if any."""

    def __init__(self, context: Context, stored: faults.StoredFault, *, whole_life: bool) -> None:
        super().__init__(context, "the env's process", "asyncrl.reproduction.service:Reproducer")
        self._stored, self._whole_life = stored, whole_life
        self.outcome: SetOnce[list[Fault]] = SetOnce()
        self.first_difference: str | None = None
        self.reached_last_call = False

    async def work(self, child: Child[Reproducer]) -> None:
        await self.load(child, self.context.seeds)
        await child.call(child.service.repeat, self._stored.journal, self._stored.fault.phase, self._whole_life)
        self.outcome.settle([])
        await asyncio.Future()

    def on_notice(self, notice: str | None) -> None:
        self.reached_last_call |= notice is None
        self.first_difference = self.first_difference or notice

    def judge(self, fault: Fault) -> float:
        self.refuse_hopeless(fault)
        self.outcome.settle([fault])
        return 3600.0  # the attempt is over, and is about to be cancelled


def reproduce(folder: Path, number: int | None, *, debug: bool, listener: Callable[[Event], None]) -> tuple[bool, str]:
    """Whether the fault recurred, and what to tell the user."""
    stored = faults.read(folder.absolute(), number)
    attempts = _attempts(pickle.loads(stored.journal), stored.number)
    # The env's arguments are given only so that the secrets among them are masked.
    arguments = pickle.loads(stored.recipe.unexpanded)[1:] if stored.recipe.unexpanded else ()
    config = validate({"workers": stored.deadlines, "env": {"kwargs": {"arguments": arguments}}}, needs_env=False)
    redact = Redactor(config)
    # The env may read files by relative paths.
    with contextlib.chdir(stored.cwd if Path(stored.cwd).is_dir() else "."):
        for whole_life in attempts:
            context = Context.create(config, 0)
            context.recipe = stored.recipe
            context.events.listeners.append(listener)
            context.events.emit("repeating", f"Repeating fault {stored.number}: {stored.fault.message}")
            handle = _ReproducerHandle(context, stored, whole_life=whole_life)
            # With only one way to try, a debugger need not wait for a supervised attempt.
            at_once = debug and len(attempts) == 1
            found = [] if at_once else asyncio.run(_attempt(handle))
            if at_once or (found and handle.reached_last_call and _is_same(found[0], stored.fault)):
                if debug:
                    from asyncrl.reproduction.debugging import debug_here

                    return debug_here(stored, redact, whole_life=whole_life)
                return True, redact(found[0].report())
    return False, redact(explain_absence(stored, handle.first_difference, found[0] if found else None))


async def _attempt(handle: _ReproducerHandle) -> list[Fault]:
    return await serve_alone([handle], handle.outcome.get())


def explain_absence(stored: faults.StoredFault, first_difference: str | None, other: Fault | None) -> str:
    fault = stored.fault
    place = fault.phase.label if fault.phase is not None else "that call"
    lines = [f"Fault {stored.number} did not recur."]
    if first_difference:
        lines.append(f"The env first behaved otherwise {first_difference}.")
    elif other is None:
        moment = f"step {fault.step:,} of its episode" if fault.step else place
        lines.append(f"The env first behaved otherwise in {moment}, which succeeded. Until then it did just the same.")
    if other:
        lines.append(f"It failed at another point, or in another way:\n{replace(other, advice='').report()}")
    lines.append(
        "Unless its code has changed, the env depends on something besides its seed and its actions: the outside "
        "world, or a random generator that its seed does not set or that it shares with other envs."
    )
    return "\n".join(lines)


def _attempts(recording: Recording, number: int) -> list[bool]:
    """Whether to repeat the env's whole life, for each try: first only its last episodes, if that is much less."""
    life, attempts = recording.life, []
    start = life.last_start()
    if start is not None and life.events[start][0] >= recording.first:
        attempts.append(False)
    if life.complete and recording.first == life.start:
        attempts = [*attempts, True] if attempts and life.events[start or 0][0] > life.start else [True]
    if not attempts:
        kept = plural(len(recording.checks), "step")
        raise ConfigError(
            f"Fault {number} cannot be repeated: the journal holds the last {kept}, and it would take more."
        )
    return attempts


def _is_same(found: Fault, stored: Fault) -> bool:
    """The line may have moved since, and a secret in the text is masked in the stored one."""
    kinds = [(fault.kind, fault.phase) for fault in (found, stored)]
    names = [fault.detail.partition(":")[0] if fault.kind == "exception" else "" for fault in (found, stored)]
    return kinds[0] == kinds[1] and names[0] == names[1]
