"""A child's heartbeat: a few integers in shared memory that it writes and the supervisor samples."""

from dataclasses import replace
from mmap import mmap
from typing import NamedTuple

from asyncrl.errors import Fault, Phase

PHASE, ENV, STEP, BEATS, ENVS_ALIVE, INTERRUPT = range(6)
_CELLS_BYTES = 64
#: Only the pages that are written take memory.
SIZE = 20 << 20


class Reading(NamedTuple):
    phase: Phase
    env: int | None
    step: int | None
    beats: int

    def locate(self, fault: Fault) -> Fault:
        """The fault, as having happened at this moment."""
        return replace(fault, phase=self.phase, env=self.env, step=self.step)


class Interrupted(BaseException):
    """The supervisor wants the call in hand dropped, because the child is about to be stopped."""


class Heartbeat:
    def __init__(self, memory: mmap | None = None) -> None:
        whole = memoryview(mmap(-1, SIZE) if memory is None else memory)
        self.cells = whole[:_CELLS_BYTES].cast("q")
        #: Whatever else the child wants the supervisor to find after a crash.
        self.journal_memory: memoryview | None = whole[_CELLS_BYTES:]
        #: The coroutine that the main thread is waiting for, if any, to be shown with the stacks.
        self.awaiting: object = None

    def freeze(self) -> None:
        """Keep the last values, and let go of the shared memory with its descriptor."""
        self.cells = memoryview(bytearray(self.cells)).cast("q")
        self.journal_memory = None

    def enter(self, phase: Phase, env: int = -1, step: int = 0) -> None:
        """Start a phase, and with it a fresh deadline. `step` is the step of that env's episode."""
        cells = self.cells
        cells[PHASE] = phase
        cells[ENV] = env
        cells[STEP] = step
        cells[BEATS] += 1

    def proceed(self, phase: Phase) -> None:
        """Like `enter`, at a point where the call in hand can safely be dropped."""
        if self.cells[INTERRUPT]:
            raise Interrupted
        self.enter(phase)

    def read(self) -> Reading:
        phase, env = Phase(self.cells[PHASE]), self.cells[ENV]
        step = self.cells[STEP] if phase == Phase.STEP else 0
        return Reading(phase, env if phase.in_env and env >= 0 else None, step or None, self.cells[BEATS])
