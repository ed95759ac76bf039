"""Which env started which process, so that one env's simulator can be ended without its neighbours'."""

import contextlib
import time
from collections.abc import Iterator

import psutil

from asyncrl.errors import NeedsFreshProcess
from asyncrl.process import system

_KILL_TIMEOUT_S = 3.0
CANNOT_TELL = "the processes of the env that failed cannot be told from those of the others"


class Simulators:
    """A process belongs to an env if it appeared while that env was being built, or descends from one that did."""

    def __init__(self) -> None:
        self._shared = system.descendants()  # started by importing the env's module
        self._owned: dict[int, set[psutil.Process]] = {}

    def any(self) -> bool:
        return bool(system.descendants() - self._shared)

    @contextlib.contextmanager
    def building(self, index: int) -> Iterator[None]:
        before = system.descendants()
        try:
            yield
        finally:
            self._owned.setdefault(index, set()).update(system.descendants() - before)

    @contextlib.contextmanager
    def closing(self, index: int) -> Iterator[None]:
        """Afterwards, kill what that env's `close` has left of its processes."""
        started = self._owned.pop(index, set())
        if not (running := system.descendants()):
            yield
            return
        its_own = _with_children(started)
        unowned = running - its_own - _with_children(self._shared.union(*self._owned.values()))
        yield
        left = system.descendants()
        # If `close` ended one of unknown origin, that was this env's. If a neighbour has none, this one's may serve it.
        if (unowned and unowned <= left) or (its_own & left and not all(self._owned.values())):
            raise NeedsFreshProcess(CANNOT_TELL)
        give_up = time.monotonic() + _KILL_TIMEOUT_S
        while (alive := its_own & system.descendants()) and time.monotonic() < give_up:
            for process in alive:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.005)


def _with_children(processes: set[psutil.Process]) -> set[psutil.Process]:
    family = set(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
    return family
