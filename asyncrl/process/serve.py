"""The inside of every child: build one service object, then answer calls on it, one at a time."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import socket
import threading
from typing import Any

from asyncrl.errors import BadData, BadPolicy, ConfigError, Fault, Phase, RunFailed
from asyncrl.errors.frames import describe_exception, dump_coroutine, dump_threads
from asyncrl.process import system
from asyncrl.process.framing import Unframer, frame
from asyncrl.process.heartbeat import INTERRUPT, Heartbeat, Interrupted


class Service:
    """What a child offers. The supervisor calls its methods by name."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat

    def idle(self, channel: socket.socket) -> None:
        """Do background work, if there is any, until the next call arrives on `channel`."""

    def close(self) -> None:
        """Release what killing the process would not."""


_service: Service


def invoke(method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(_service, method)(*args, **kwargs)


def main(service_name: str, heart: bytes) -> None:
    global _service
    channel, stacks = system.settle()
    for end in (channel, stacks):
        end.setblocking(True)
    heartbeat = Heartbeat(pickle.loads(heart).map())
    _offer_stacks(stacks, heartbeat)
    heartbeat.enter(Phase.BOOT)
    module, _, name = service_name.partition(":")
    gc.disable()  # imports make objects that last, and searching them for cycles takes a fifth of the start-up
    _service = service = getattr(importlib.import_module(module), name)(heartbeat)
    gc.freeze()
    gc.enable()
    unframer, pid = Unframer(), os.getpid()
    heartbeat.enter(Phase.IDLE)
    with contextlib.suppress(ConnectionError):
        while data := channel.recv(1 << 16):
            for request in unframer.feed(data):
                reply = _answer(service, request)
                if os.getpid() != pid:  # the user's code forked, and the copy fell out of it
                    os._exit(1)
                heartbeat.enter(Phase.IDLE)
                channel.sendall(frame(reply))
            service.idle(channel)


def _answer(service: Service, request: bytes) -> bytes:
    try:
        call, resumes = pickle.loads(request)
        if resumes:
            service.heartbeat.cells[INTERRUPT] = 0
        return pickle.dumps((call(), None))
    except Interrupted:
        return pickle.dumps((None, None))
    except BaseException as error:  # sys.exit() in an env is a fault like any other
        phase, env, _ = service.heartbeat.read()
        return pickle.dumps((None, fault_from(error, phase, env)))


def first_error(error: BaseException) -> BaseException:
    """What ended a group of a supervisor's tasks."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def first_fault(error: BaseException) -> Fault:
    error = first_error(error)
    return error.fault if isinstance(error, RunFailed) else fault_from(error, None, None)


def fault_from(error: BaseException, phase: Phase | None, env: int | None) -> Fault:
    if isinstance(error, ConfigError):
        return Fault("config", "refused the settings", str(error))
    if isinstance(error, BadData):
        return Fault("bad_data", "got bad data", str(error), phase=phase, env=env, where=error.where)
    if isinstance(error, BadPolicy):
        return Fault("exception", "got no usable action", str(error), phase=phase)
    detail, where, traceback = describe_exception(error)
    return Fault("exception", "raised", detail, phase=phase, env=env, where=where, traceback=traceback)


def _offer_stacks(line: socket.socket, heartbeat: Heartbeat) -> None:
    """Send every thread's stack on `line` whenever a byte arrives on it."""

    def answer() -> None:
        for _ in requests:
            awaiting = heartbeat.awaiting
            dump = dump_threads() + ("" if getattr(awaiting, "cr_running", True) else dump_coroutine(awaiting))
            with contextlib.suppress(OSError):
                line.sendall(dump.encode("ascii", "backslashreplace"))
        os._exit(1)  # the supervisor is gone

    requests = system.stack_requests(line)
    threading.Thread(target=answer, name="asyncrl-stacks", daemon=True).start()
