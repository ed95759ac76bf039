"""The inside of every child: build one service object, then answer calls on it, one at a time."""

import contextlib
import gc
import importlib
import os
import pickle
import socket
import threading
from typing import Any

from asyncrl.errors import BadCall, BadData, BadPolicy, ConfigError, Fault, NeedsFreshProcess, Phase, RunFailed
from asyncrl.errors.frames import describe_exception, dump_coroutine, dump_threads
from asyncrl.process import system
from asyncrl.process.framing import Unframer, frame
from asyncrl.process.heartbeat import INTERRUPT, Heartbeat, Interrupted, Reading


class Service:
    """What a child offers. The supervisor calls its methods by name."""

    #: The child's end of `Child.direct`, if its role has one.
    direct: socket.socket

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat

    def idle(self, channel: socket.socket) -> None:
        """Do background work, if there is any, until the next call arrives on `channel`."""

    def close(self) -> None:
        """Release what killing the process would not."""


_service: Service
_channel: socket.socket
_pid = os.getpid()


def invoke(method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(_service, method)(*args, **kwargs)


def notify(notice: object) -> None:
    """Tell the supervisor something at once, without ending the call in hand."""
    _send(pickle.dumps(("notice", notice)))


def _send(message: bytes) -> None:
    if os.getpid() != _pid:  # the user's code forked, and the copy returned into ours
        os._exit(1)
    _channel.sendall(frame(message))


def main(service_name: str, heartbeat_memory: bytes) -> None:
    global _service, _channel
    channel, stacks, *direct = system.settle()
    _channel = channel
    for end in (channel, stacks):
        end.setblocking(True)
    heartbeat = Heartbeat(pickle.loads(heartbeat_memory).map())
    _offer_stacks(stacks, heartbeat)
    heartbeat.enter(Phase.BOOT)
    module, _, name = service_name.partition(":")
    gc.disable()  # imports make objects that last, and searching them for cycles takes a fifth of the start-up
    _service = service = getattr(importlib.import_module(module), name)(heartbeat)
    if direct:
        service.direct = direct[0]
    gc.freeze()
    gc.enable()
    unframer = Unframer()
    heartbeat.enter(Phase.IDLE)
    with contextlib.suppress(ConnectionError):
        while data := channel.recv(1 << 16):
            for request in unframer.feed(data):
                reply = _answer(service, request)
                heartbeat.enter(Phase.IDLE)
                _send(reply)
            service.idle(channel)


def _answer(service: Service, request: bytes) -> bytes:
    try:
        call, resumes = pickle.loads(request)
        if resumes:
            service.heartbeat.cells[INTERRUPT] = 0
        return pickle.dumps(("result", call()))
    except Interrupted:
        return pickle.dumps(("result", None))
    except BaseException as error:  # sys.exit() in an env is a fault like any other
        return pickle.dumps(("fault", fault_from(error, service.heartbeat.read())))


def first_error(error: BaseException) -> BaseException:
    """What ended a group of a supervisor's tasks."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def first_fault(error: BaseException) -> Fault:
    error = first_error(error)
    return error.fault if isinstance(error, RunFailed) else fault_from(error)


def fault_from(error: BaseException, reading: Reading | None = None) -> Fault:
    """`reading` says what the process was doing."""
    if isinstance(error, ConfigError):
        return Fault("config", "refused the settings", str(error))
    if isinstance(error, NeedsFreshProcess):
        return Fault("requested", "is being replaced with all its envs", str(error))
    if isinstance(error, BadData):
        fault = Fault("bad_data", "got bad data", str(error), where=error.where)
    elif isinstance(error, BadCall):
        fault = Fault("exception", "failed", str(error))
    elif isinstance(error, BadPolicy):
        fault = Fault("exception", "got no usable action", str(error))
    else:
        detail, where, traceback = describe_exception(error)
        fault = Fault("exception", "raised", detail, where=where, traceback=traceback)
    return reading.locate(fault) if reading else fault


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
