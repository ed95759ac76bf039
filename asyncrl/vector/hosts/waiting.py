"""How a worker of plain envs waits for its next request. For a quick env, waking up takes as long as stepping."""

import contextlib
import os
import select
import socket
import sys
import time

from asyncrl.vector.messages import Plan

#: A worker stays awake this long for a request, and only if the last one came that soon. A learner takes longer.
_AWAKE_S = 0.0003
#: One that has to wait this long to get its core back is not alone there, and for a while sleeps at once.
_CROWDED_S, _RETREAT_S = 0.001, 0.05
_SIZE = 1 << 16


class Waiter:
    def __init__(self, line: socket.socket, plan: Plan, number: int) -> None:
        self._line = line
        self._may_spin = len(plan.groups) <= plan.cores
        self._came_soon, self._retreat_until = False, 0.0
        self._home: set[int] = set()
        if sys.platform == "linux":
            self._poll = select.poll()
            self._poll.register(line, select.POLLIN)
            if len(cores := sorted(os.sched_getaffinity(0))) == len(plan.groups):
                self._home = {cores[number]}

    def receive(self) -> bytes:
        if sys.platform != "linux" or not self._may_spin:
            return self._line.recv(_SIZE)
        began = now = time.perf_counter()
        while self._came_soon and self._retreat_until < now < began + _AWAKE_S:
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > _CROWDED_S:
                self._retreat_until = now + _RETREAT_S
            if self._poll.poll(0):
                return self._line.recv(_SIZE)
        # With no core idle, Linux often wakes two workers on one. Only the sleep is tied to a core, never the env.
        cores = os.sched_getaffinity(0)
        with contextlib.suppress(OSError):  # that core has been taken from us
            os.sched_setaffinity(0, self._home & cores or cores)
        try:
            data = self._line.recv(_SIZE)
        finally:
            os.sched_setaffinity(0, cores)
        self._came_soon = time.perf_counter() - began < _AWAKE_S
        return data
