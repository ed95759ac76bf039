"""Running trainers from benchmarks."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil


class Live:
    def __init__(self, process: subprocess.Popen, folder: Path) -> None:
        self.process, self.folder = process, folder

    def lines(self, name: str = "metrics.jsonl") -> list[dict]:
        text = (self.folder / name).read_text() if (self.folder / name).exists() else ""
        return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]

    def wait_for(self, condition):
        while not (found := condition()):
            if self.process.poll() is not None:
                sys.exit(self.process.stderr.read())
            time.sleep(0.25)
        return found


@contextlib.contextmanager
def running(*words: str, prefix: tuple[str, ...] = ()) -> Iterator[Live]:
    """`asyncrl run`, with no end of its own."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *prefix,
            sys.executable,
            "-m",
            "asyncrl",
            "run",
            "--dir",
            folder,
            *words[:1],
            "total_steps=1e10",
            *words[1:],
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield Live(process, Path(folder))
            finally:
                process.terminate()
                process.communicate()


def pss_mb(pid: int) -> float:
    """The proportional memory of a process and its descendants."""
    root = psutil.Process(pid)
    return sum(process.memory_full_info().pss for process in (root, *root.children(recursive=True))) / 1e6


def output_of(module: str, *arguments: object, python: str = sys.executable) -> str:
    done = subprocess.run([python, "-m", module, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout
