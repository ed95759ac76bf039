"""A small process that outlives the supervisor just long enough to kill whatever the run started."""

import os
import select
import signal
import sys

from asyncrl.process.posix import marks

assert sys.platform != "win32"


def main(supervisor: int, run: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # Stdin closes when the supervisor dies, unless a fork of its host holds it open; then the parent changes.
    while os.getppid() == supervisor and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
    marks.kill_marked(lambda mark: mark >> marks.CHILD_BITS == run)
