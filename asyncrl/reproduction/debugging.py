"""`asyncrl reproduce --pdb`: repeating a fault in this process, with the terminal and no deadline."""

import contextlib
import pdb
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FrameType, TracebackType
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.errors.frames import is_users_file
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.process.serve import fault_from
from asyncrl.reproduction.handle import explain_absence
from asyncrl.reproduction.service import Reproducer
from asyncrl.seeds import Seeds
from asyncrl.storage.faults import StoredFault


def debug_here(stored: StoredFault, redact: Callable[[str], str], *, whole_life: bool) -> tuple[bool, str]:
    """An exception is examined where it was raised. For any other fault, stop as the failing call begins."""
    reproducer, differences = Reproducer(Heartbeat()), list[str]()
    reproducer.on_difference = differences.append
    reached_last_call = False

    def before_last_call() -> None:
        nonlocal reached_last_call
        reached_last_call = True
        if stored.fault.kind != "exception":
            _stop_in_users_code()

    reproducer.before_last_call = before_last_call  # type: ignore[method-assign]
    try:
        reproducer.load(stored.recipe, Seeds(0))
        reproducer.repeat(stored.journal, stored.fault.phase, whole_life)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, pdb.bdb.BdbQuit):  # type: ignore[attr-defined]
            return True, "The debugger was left before the call had ended."
        fault = replace(fault_from(error, reproducer.heartbeat.read()), who="the env").scrubbed(redact)
        if fault.kind == "exception" and error.__traceback__:
            print(fault.report(), file=sys.stderr)
            pdb.post_mortem(_users_part(error.__traceback__))
        if not reached_last_call:
            return False, explain_absence(stored, next(iter(differences), None), fault)
        return True, fault.report()
    finally:
        sys.settrace(None)
        with contextlib.suppress(Exception):  # a consequence of the fault
            reproducer.close()
    return False, explain_absence(stored, next(iter(differences), None), None)


def _stop_in_users_code() -> None:
    def watch(frame: FrameType, event: str, _: Any) -> Any:
        name = frame.f_code.co_name
        if not is_users_file(frame.f_code.co_filename) and not _is_innermost_env(frame, name):
            return None
        print("This is the call that failed. Step through it with `n` and `s`.", file=sys.stderr)
        debugger = pdb.Pdb()
        debugger.set_trace(frame)
        return debugger.trace_dispatch

    sys.settrace(watch)


def _is_innermost_env(frame: FrameType, name: str) -> bool:
    """For an env from an installed package, where no frame is the user's own."""
    env = frame.f_locals.get("self") if name in ("step", "reset", "close") else None
    return env is not None and getattr(env, "unwrapped", None) is env


def _users_part(traceback: TracebackType) -> TracebackType:
    """Without the frames below the user's last, so that the debugger starts there."""
    links: list[TracebackType] = [traceback]
    while links[-1].tb_next:
        links.append(links[-1].tb_next)
    if users := [link for link in links if is_users_file(link.tb_frame.f_code.co_filename)]:
        users[-1].tb_next = None
        return users[0]
    return traceback
