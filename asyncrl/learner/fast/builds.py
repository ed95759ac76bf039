"""Compiled gradient steps on disk, and the process that makes one."""

import contextlib
import hashlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from asyncrl.algorithms import Algorithm
from asyncrl.files import own_digest
from asyncrl.learner.fast.arguments import Arguments, Signature, copied
from asyncrl.learner.fast.compiler import FACTS, LIBRARY, Job
from asyncrl.process.interpreter import Interpreter

_COMPILER = os.environ.get("CXX", "g++")
_LONGEST_S = 600
_KEPT = 100
#: Under `algo`: these reach a step as tensors or as shapes, or not at all.
NOT_BAKED_IN = {"lr", "lr_schedule", "epochs", "rollout_steps", "minibatch_size", "max_policy_lag", "learning_starts"}


class BuildFailed(Exception):
    pass


def has_compiler() -> bool:
    return shutil.which(_COMPILER) is not None


def folder_for(algorithm: Algorithm[Any, Any], signature: Signature, threads: int) -> Path:
    """Named after all that a library depends on. The CPU counts: machines of a cluster often share a home."""
    config = algorithm.config
    features = subprocess.run([_COMPILER, "-march=native", "-dM", "-E", "-"], input=b"", capture_output=True).stdout
    facts = (
        config.algo.model_dump(exclude=NOT_BAKED_IN),
        config.model.model_dump(),
        config.learner.precision,
        algorithm.spaces.description,
        signature,
        torch.__version__,
        threads,
        features,
        own_digest(),
    )
    return _cache() / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "asyncrl").absolute()  # noqa: PTH111


class Build:
    """Works in a scratch folder, so that `folder` is either absent or whole."""

    def __init__(self, algorithm: Algorithm[Any, Any], arguments: Arguments, folder: Path, threads: int) -> None:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder, self._scratch = folder, Path(tempfile.mkdtemp(prefix="scratch-", dir=folder.parent))
        self._deadline = time.monotonic() + _LONGEST_S
        state = algorithm.state_dict()
        job = Job(algorithm.config, algorithm.spaces.description, state, copied(arguments), threads, own_digest())
        (self._scratch / "job").write_bytes(pickle.dumps(job))
        command = [sys.executable, "-W", "ignore", *Interpreter().calling("asyncrl.learner.fast.compiler")]
        scratch = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR"), str(self._scratch))
        with (self._scratch / "job").open("rb") as file:
            self._process = subprocess.Popen(command, stdin=file, cwd=self._scratch, env=os.environ | scratch)

    def ended(self, wait_s: float = 0.0) -> bool:
        if time.monotonic() > self._deadline:
            self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_s)
        return self._process.returncode is not None

    def cancel(self) -> None:
        """The compiler's own children are left to the supervisor, which ends them with the learner."""
        self._process.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def finish(self) -> None:
        """Keep what the process made, once it has ended."""
        try:
            if self._process.returncode:
                raise BuildFailed("the compiler failed; its output is in the learner's log")
            (made := self._scratch / "made").mkdir()
            for name in (LIBRARY, FACTS):
                with (self._scratch / name).rename(made / name).open("rb+") as file:
                    os.fsync(file.fileno())
            if not self.folder.exists():  # another run may have been quicker
                made.rename(self.folder)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)


def prune() -> None:
    """Remove the least recently used, and what a killed run left half built."""
    with contextlib.suppress(OSError):  # there is no cache, or another run is pruning it
        aged = sorted((time.time() - path.stat().st_mtime, path) for path in _cache().iterdir())
        for rank, (age_s, path) in enumerate(aged):
            if rank >= _KEPT or (path.name.startswith("scratch-") and age_s > 2 * _LONGEST_S):
                shutil.rmtree(path, ignore_errors=True)
