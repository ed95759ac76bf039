"""An env that misbehaves on command.

Env N takes orders from a file named `order-N` in the folder where it was built, such as `step raise`: a phase
(build, reset, step or close) and a misdeed. It removes the file unless the order ends in `always`, and notes the
time in `obeyed`.
"""

import asyncio
import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing import shared_memory
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from asyncrl.files import patiently
from tests.counting import Counting

HOME = Path.cwd()
MARKUP = '<img src=x onerror="document.title=1">'
kept = []


def fail():
    raise RuntimeError("the simulator lost its licence")


def spin():
    while True:
        pass


def ignore_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1000)


def segfault():
    print("about to touch address 0")
    ctypes.string_at(0)


def fork_and_die():
    """The fork keeps every pipe of the worker open."""
    if os.fork():
        os._exit(7)
    time.sleep(1000)


def start_simulators():
    """A plain child, one that hides as well as it can, and a multiprocessing one."""
    sleep = [sys.executable, "-c", "import time; time.sleep(1000)"]
    kept.append(subprocess.Popen(sleep))
    hidden = subprocess.check_output(["/bin/sh", "-c", "sleep 1000 >&- 2>&- & echo $!"], env={}, start_new_session=True)
    kept.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,)))
    kept[-1].start()
    (HOME / "shared-memory").write_text(shared_memory.SharedMemory(create=True, size=8).name)
    with (HOME / "simulators").open("a") as file:
        print(kept[-2].pid, int(hidden), kept[-1].pid, file=file)


def start_orphans():
    """Each keeps one tie to the worker: its environment, its session or its parent."""
    orphan = ["/bin/sh", "-c", "sleep 1000 >&- 2>&- & echo $!"]
    pids = [subprocess.check_output(orphan, **options) for options in ({"start_new_session": True}, {"env": {}})]
    kept.append(subprocess.Popen(["/bin/sleep", "1000"], env={}, start_new_session=True))
    (HOME / "orphans").write_text(f"{int(pids[0])} {int(pids[1])} {kept[-1].pid}")


def be_rude():
    os.write(1, b"\xff\xfe not UTF-8 \x1b[2J\n" + b"flood\n" * 500_000)
    assert sys.stdin.read() == ""
    os.chdir("/")
    sys.stdout.close()
    os.closerange(0, 3)


MISDEEDS = {
    "raise": fail,
    "markup": lambda: sys.exit(MARKUP + "\x1b]0;title\x07"),
    "exit": lambda: sys.exit(3),
    "quit": lambda: os._exit(0),
    "segfault": segfault,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "fork": fork_and_die,
    "sleep": lambda: time.sleep(1000),
    "spin": spin,
    "crawl": lambda: time.sleep(0.05),
    "native": lambda: ctypes.PyDLL(None).sleep(1000),
    "deaf": ignore_sigterm,
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "dawdle": lambda: ctypes.PyDLL(None).sleep(3) and fail(),  # fails if anything interrupts the call
    "simulators": start_simulators,
    "orphans": start_orphans,
    "rude": be_rude,
    # Outside the step, since filling so much memory can take longer than its deadline.
    "leak": lambda: threading.Thread(target=kept.extend, args=[(b"x" * size for size in [1 << 20] * 400)]).start(),
}


def observing(change):
    """A step with such an observation is never a terminated one, which may have any."""

    def spoil(obs, *rest):
        return (change(obs), *rest) if len(rest) == 1 else (change(obs), rest[0], False, *rest[2:])

    return spoil


SPOILERS = {
    "nan": observing(lambda obs: np.where(np.arange(7) == 5, np.nan, obs).astype("f")),
    "inf-at-end": lambda obs, reward, *rest: (obs + np.inf, reward, False, True, {}),
    "inf-reward": lambda obs, reward, *rest: (obs, float("inf"), *rest),
    "shape": observing(lambda obs: obs[:1]),
    "none": observing(lambda obs: None),
    "four": lambda obs, reward, terminated, truncated, info: (obs, reward, terminated, info),
}


class Faulty(Counting):
    misdeed = None

    def __init__(self, env_index, delay_s=0.002):
        super().__init__(env_index)
        self.order, self.delay_s = HOME / f"order-{env_index}", delay_s
        self.obey("build")

    def reset(self, *, seed=None, options=None):
        return self.obey("reset")(*super().reset(seed=seed))

    def step(self, action):
        if self.delay_s:
            time.sleep(self.delay_s)
        *outcome, _ = super().step(action)
        return self.obey("step")(*outcome, {"unpicklable": sys.modules})

    def close(self):
        self.obey("close")
        (HOME / f"closed-{self.order.name}").touch()

    def obey(self, phase):
        """Returns what to do to the call's result."""
        try:
            when, misdeed, *always = patiently(self.order.read_text).split()  # Windows bars it during its rename
        except FileNotFoundError:
            when = None
        if when != phase:
            return lambda *result: result
        self.misdeed = misdeed
        if not always:
            patiently(self.order.unlink)
        (HOME / "obeyed").write_text(str(time.time()))
        if misdeed in MISDEEDS:
            MISDEEDS[misdeed]()
        return SPOILERS.get(misdeed, lambda *result: result)


def order(folder, text, env=0):
    (folder / "draft").write_text(text)
    (folder / "draft").rename(folder / f"order-{env}")


class AwaitedFaulty(Faulty):
    """The same as a coroutine, with misdeeds that only a coroutine can commit."""

    def __init__(self, env_index):
        super().__init__(env_index, delay_s=0)
        self.helper = asyncio.get_running_loop().create_task(asyncio.sleep(1000))

    async def reset(self, *, seed=None, options=None):
        await asyncio.sleep(0)
        return super().reset(seed=seed)

    async def step(self, action):
        await asyncio.sleep(self.np_random.uniform(0, 0.04))
        outcome = super().step(action)
        if self.misdeed == "await":
            await asyncio.Event().wait()
        while self.misdeed == "stubborn":
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(1000)
        if self.misdeed == "cancelled":
            raise asyncio.CancelledError
        return outcome

    async def close(self):
        super().close()
        self.helper.cancel()
        await self.helper  # a common idiom, which raises CancelledError


def make_awaited(env_index):
    return AwaitedFaulty(env_index)


async def make_awaited_later(env_index):
    await asyncio.sleep(0.01)
    return AwaitedFaulty(env_index)
