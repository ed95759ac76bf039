"""The user's thread's side of all the lines: sending requests, and waiting for each to end."""

import os
import pickle
import selectors
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

from asyncrl import references
from asyncrl.context import Context
from asyncrl.errors import Fault
from asyncrl.vector.handle import EnvLost, WorkerLost, WorkerUp
from asyncrl.vector.line import Line
from asyncrl.vector.messages import Plan, Reply
from asyncrl.vector.records import Records
from asyncrl.vector.supervisor import Supervisor

#: On Windows, Ctrl-C is noticed only between two waits. The supervisor also wants to see that someone still waits.
_TICK_S = 0.1
_PROMPT_MS, _MOST_PROMPT_WORKERS = 5, 8


class Exchange(ABC):
    """Everything here runs on the user's thread, so results and faults are taken in only while that thread waits."""

    plan: Plan

    def __init__(self, context: Context, mode: AutoresetMode, records: Records) -> None:
        self._context = context
        self._selector = selectors.DefaultSelector()
        self._lines: dict[int, Line] = {}
        #: For each worker that is being replaced, the requests that wait for it.
        self._backlog: defaultdict[int, list[tuple[bytes, int]]] = defaultdict(list)
        #: An env that fails is named in a reply and in a report, in either order.
        self._failed: set[int] = set()
        self._reports: dict[int, Fault] = {}
        self._failure: BaseException | None = None
        #: True while records are being changed. If an interrupt leaves it so, they cannot be trusted.
        self._torn = False
        self._slowest: Line | None = None
        self._supervisor = Supervisor(context, mode, records)
        self._selector.register(self._supervisor.bell, selectors.EVENT_READ)
        self._pid = os.getpid()
        self._close = weakref.finalize(self, _close, self._pid, self._supervisor, self._selector, self._lines)

    @abstractmethod
    def _on_reply(self, reply: Reply) -> None: ...

    @abstractmethod
    def _on_lost(self, index: int, report: str) -> None:
        """The env is gone, with the request that was out for it, if any."""

    def close(self) -> None:
        self._close()

    def _enter(self) -> None:
        """Call it before any request, and `_wait` after."""
        if self._failure:
            raise self._failure
        if not self._close.alive:
            raise ClosedEnvironmentError("The envs have been closed.")
        if os.getpid() != self._pid:  # a fork has no supervisor, and would take its parent's replies
            raise RuntimeError("These envs belong to the process that made them. Make new ones in this fork.")
        if self._torn:
            self._start_afresh()
        self._torn = True

    def _send(self, number: int, request: bytes, envs: int) -> None:
        if (line := self._lines.get(number)) is None:
            self._backlog[number].append((request, envs))
            return
        line.send(request, envs)
        if line.unsent:
            self._watch(number)

    def _wait(self, done: Callable[[], Any]) -> None:
        """Sleep, and take in what arrives, until `done`."""
        while not done():
            self._poll(_TICK_S)
        self._torn = False

    def _take_prompt_replies(self) -> None:
        """A short cut for when all replies are needed. `_wait` deals with whatever it leaves.

        It waits for the slowest worker only: waking up for an early reply would take the core from a busy one.
        """
        if (slowest := self._slowest) is None or not slowest.owed or len(self._lines) > _MOST_PROMPT_WORKERS:
            return
        self._supervisor.wanted, self._torn = True, False
        slowest.await_reply(_PROMPT_MS)
        self._torn = True
        for line in self._lines.values():
            for reply in (line.owed and line.read()) or ():
                self._take_reply(line, reply)

    def _poll(self, timeout_s: float) -> None:
        self._supervisor.wanted, self._torn = True, False
        ready = self._selector.select(timeout_s)
        self._torn = True
        for key, events in ready:
            if key.data is None:
                self._take_news()
                break  # a line may have been closed
            line = self._lines[key.data]
            if events & selectors.EVENT_WRITE:
                line.flush()
                self._watch(key.data)
            if (replies := line.read()) is None:
                self._selector.unregister(line.socket)
            for reply in replies or ():
                self._slowest = line
                self._take_reply(line, reply)
        self._torn = False

    def _watch(self, number: int) -> None:
        line = self._lines[number]
        if line.socket in self._selector.get_map():
            self._selector.modify(line.socket, line.events, number)

    def _take_reply(self, line: Line, data: bytes) -> None:
        reply = Reply(*self.loads(data))
        line.owed -= len(reply.done) + len(reply.failed)
        self._on_reply(reply)
        for index in reply.failed:
            self._failed.add(index)
            self._conclude(index)

    def _conclude(self, index: int) -> None:
        if index in self._failed and index in self._reports:
            self._failed.remove(index)
            self._on_lost(index, self._text(self._reports.pop(index)))

    def _take_news(self) -> None:
        self._supervisor.bell.recv(1 << 12)
        while self._supervisor.news:
            match news := self._supervisor.news.popleft():
                case Plan():
                    self._follow(news)
                case WorkerUp(number, line):
                    self._lines[number] = line
                    self._selector.register(line.socket, line.events, number)
                    for request in self._backlog.pop(number, ()):
                        self._send(number, *request)
                case EnvLost(index, fault):
                    self._reports[index] = fault
                    self._conclude(index)
                case WorkerLost(number, fault, plan):
                    self._lose_worker(number, fault, plan)
                case _:
                    self._failure = news
                    self.close()
                    raise news

    def _follow(self, plan: Plan) -> None:
        self.plan = plan
        self._groups = [(slice(envs.start, envs.stop), len(envs)) for envs in plan.groups]
        self._worker_of = {index: number for number, envs in enumerate(plan.groups) for index in envs}

    def _lose_worker(self, number: int, fault: Fault, plan: Plan) -> None:
        if (line := self._lines.get(number)) is None:
            return
        for reply in line.read_rest():
            self._take_reply(line, reply)
        if line.socket in self._selector.get_map():
            self._selector.unregister(line.socket)
        self._lines.pop(number).socket.close()
        self._slowest = None
        lost = self.plan.groups[number]
        self._follow(plan)
        for index in lost:
            self._failed.discard(index)
            shared = fault if fault.env == index else replace(fault, outcome=f"Env {index} was in that process.")
            self._on_lost(index, self._text(self._reports.pop(index, shared)))

    def _start_afresh(self) -> None:
        """A reply may have been dropped half read. Losing every worker brings each env back to a known state."""
        old = list(self._lines.values())
        for line in old:
            line.abandon()
        self._supervisor.replace_workers()
        try:
            self._wait(lambda: not any(line in old for line in self._lines.values()))
        except BaseException:
            self._torn = True
            raise

    def _text(self, fault: Fault) -> str:
        return fault.scrubbed(self._context.events.redact).report()

    def loads(self, data: bytes) -> Any:
        """Unpickle what a worker sent. The env's files are imported here only if it holds one of their classes."""
        try:
            return pickle.loads(data)
        except ModuleNotFoundError:
            env = self._context.config.env
            for name in (env.id, *(wrapper.id for wrapper in env.wrappers)):
                if isinstance(name, str) and (source := name.rpartition(":")[0]).endswith(".py"):
                    references.load_module(source)
            return pickle.loads(data)


def _close(pid: int, supervisor: Supervisor, selector: selectors.BaseSelector, lines: dict[int, Line]) -> None:
    if os.getpid() != pid:  # a fork of the user's program, such as a data loader, does not own the envs
        return
    supervisor.close()
    selector.close()
    supervisor.bell.close()
    for line in (*lines.values(), *(news.line for news in supervisor.news if isinstance(news, WorkerUp))):
        line.socket.close()
