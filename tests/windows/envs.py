"""The faulty env, with misdeeds as Windows has them."""

import ctypes
import faulthandler
import os
import socket
import subprocess
import sys
import time

from tests.faulty import HOME, MISDEEDS, Faulty, kept

__all__ = ["Faulty"]
SLEEP = "import time; time.sleep(1000)"


def fail():
    raise RuntimeError("the simulator lost its licence")


def crash():
    print("about to touch address 0 ✓")
    faulthandler._read_null()


def start_simulators():
    """A server that holds a port, and one whose parent has ended and that has no console or variable of ours."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = f"import os, socket; s = socket.create_server(('127.0.0.1', {port})); print(os.getpid(), flush=True)"
    kept.append(subprocess.Popen([sys.executable, "-c", f"{serve}; {SLEEP}"], stdout=subprocess.PIPE))
    hide = (
        f"import subprocess as s, sys; print(s.Popen([sys._base_executable, '-c', {SLEEP!r}], stdout=s.DEVNULL, "
        f"env={{'SYSTEMROOT': {os.environ['SYSTEMROOT']!r}}}, creationflags=s.DETACHED_PROCESS).pid)"
    )
    hidden = subprocess.check_output([sys._base_executable, "-c", hide])
    (HOME / "draft-simulators").write_text(f"{port} {int(kept[-1].stdout.readline())} {int(hidden)}")
    (HOME / "draft-simulators").replace(HOME / "simulators")


def be_rude():
    os.write(1, b"\xff\xfe not UTF-8\n" + b"flood\n" * 500_000)
    assert sys.stdin.read() == ""
    sys.stdout.close()


MISDEEDS.update(
    {
        "raise": fail,
        "crash": crash,
        "sleep": lambda: time.sleep(1000),
        "native": lambda: ctypes.PyDLL("kernel32").Sleep(1_000_000),
        "dawdle": lambda: ctypes.PyDLL("kernel32").Sleep(1300),
        "simulators": start_simulators,
        "rude": be_rude,
    }
)
