"""Running an algorithm's gradient steps: plainly at first, then from a recording, and compiled once that pays."""

import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.algorithms import Algorithm
from asyncrl.algorithms.base import Terms
from asyncrl.config.algorithms import AlgoConfig
from asyncrl.errors import ConfigError
from asyncrl.files import own_digest
from asyncrl.learner.fast.arguments import Arguments, Signature, tensors_in
from asyncrl.learner.fast.builds import NOT_BAKED_IN, Build, BuildFailed, folder_for, has_compiler, prune
from asyncrl.learner.fast.compiler import CompiledStep, Mismatch
from asyncrl.learner.fast.proof import FastStep, disagreement
from asyncrl.learner.fast.recorded import RecordedStep
from asyncrl.models.replayable import is_replayable
from asyncrl.models.tape import tapes_work

_LOOK_EVERY = 16
#: Shapes that make up less of the calls, as those of batches with a truncation often do, stay plain.
_LEAST_SHARE = 0.2
_MOST_SHAPES = 256
#: What compiling costs; and what it saves of a step, which is overhead and does not grow with the arithmetic.
_COMPILE_S, _SAVED_SHARE, _MOST_SAVED_S = 20.0, 0.6, 0.0015
_LEAST_EVIDENCE_S = 0.5
_LEAST_SPEED_UP = 1.1


@dataclass(slots=True)
class _Shape:
    """The steps whose arguments have one signature."""

    calls: int = 0
    spent_s: float = 0.0
    fast: FastStep | None = None
    unproven: RecordedStep | None = None
    folder: Path | None = None
    recorded: bool = False
    settled: bool = False
    rejected: bool = False


def wants_stepper(algorithm: Algorithm[Any, Any]) -> bool:
    """Refuses `learner.compile=true` where it cannot be honoured."""
    config, device = algorithm.config, algorithm.device
    if config.learner.compile is not True:
        return device.type == "cpu" and is_replayable(algorithm)
    obstacles = {
        "your own algorithm or model.encoder": not config.built_in,
        "model.memory": config.model.memory != "none",
        "an Apple GPU": device.type == "mps",
        "a machine that has no C++ compiler (g++, or $CXX)": device.type == "cpu" and not has_compiler(),
    }
    if obstacle := next((name for name, applies in obstacles.items() if applies), None):
        raise ConfigError(f"learner.compile=true does not work with {obstacle}. Leave it unset.")
    return True


class Stepper:
    """Takes the place of `algorithm.step`."""

    def __init__(
        self, algorithm: Algorithm[Any, Any], heartbeat: Callable[[], None], left: Callable[[], float], threads: int = 1
    ) -> None:
        """`left` is the training that remains, as a multiple of what this process has done. `threads` is the most."""
        self._algorithm, self._heartbeat, self._left = algorithm, heartbeat, left
        config, self._threads = algorithm.config, threads
        self._at_once = config.learner.compile is True
        # When a library built in the background takes over depends on timing.
        wanted = self._at_once or (config.learner.compile == "background" and not config.deterministic)
        # The cache could not tell when the user's code has changed, and a memory's rows would take minutes to compile.
        wanted = wanted and config.built_in and config.model.memory == "none"
        self._compiles = wanted and algorithm.device.type == "cpu" and has_compiler()
        self._build: Build | None = None
        self._news: list[str] = []
        self._forget()
        if self._compiles:
            own_digest()
            prune()

    def retune(self, before: AlgoConfig, after: AlgoConfig) -> None:
        harmless = NOT_BAKED_IN if self._algorithm.config.built_in else set()
        if before.model_dump(exclude=harmless) != after.model_dump(exclude=harmless):
            self._forget()

    def close(self) -> None:
        if self._build:
            self._build.cancel()

    def _forget(self) -> None:
        self._shapes: dict[Signature, _Shape] = {}
        self._calls = 0

    def take_news(self) -> list[str]:
        news, self._news = self._news, []
        return news

    def __call__(self, *arguments: Any) -> Terms:
        tensors = tensors_in(arguments)
        signature = tuple([tensor.shape for tensor in tensors])
        if (shape := self._shapes.get(signature)) is None:
            shape = _Shape()
            if len(self._shapes) < _MOST_SHAPES:
                self._shapes[signature] = shape
        self._calls, shape.calls = self._calls + 1, shape.calls + 1
        due = shape.calls % _LOOK_EVERY == 0 and shape.calls >= _LEAST_SHARE * self._calls
        if shape.unproven is not None:
            self._prove(shape, shape.unproven, arguments)
        start = time.perf_counter()
        if shape.fast is not None:
            self._heartbeat()
            terms = shape.fast(tensors)
        elif due and not shape.recorded and (self._algorithm.device.type == "cuda" or tapes_work()):
            recorded = RecordedStep(self._algorithm, arguments)
            terms, shape.recorded = recorded.last_terms(), True
            shape.unproven = recorded if recorded.repeatable else None
        else:
            terms = {name: term.detach() for name, term in self._algorithm.gradient_step(*arguments).items()}
        shape.spent_s += time.perf_counter() - start
        if due and self._compiles and not shape.settled:
            self._improve(shape, signature, arguments)
        return terms

    def _prove(self, shape: _Shape, recorded: RecordedStep, arguments: Arguments) -> None:
        """On the call after the recording, since a value that was frozen into it shows only with other arguments."""
        shape.unproven = None
        if problem := disagreement(self._algorithm, arguments, recorded):
            self._news.append(f"A recording of the gradient step is not used: {problem}.")
        else:
            shape.fast = recorded

    def _improve(self, shape: _Shape, signature: Signature, arguments: Arguments) -> None:
        try:
            self._compile(shape, signature, arguments)
        except (BuildFailed, OSError, RuntimeError, ValueError) as error:
            if self._at_once:
                raise ConfigError(f"learner.compile is true, but {error}.") from None
            self._compiles = False
            self._news.append(f"The gradient step stays uncompiled: {error}.")

    def _compile(self, shape: _Shape, signature: Signature, arguments: Arguments) -> None:
        folder = shape.folder = shape.folder or folder_for(self._algorithm, signature, self._threads)
        if self._build is None and not folder.exists() and (self._at_once or self._pays(shape)):
            self._build = Build(self._algorithm, arguments, folder, self._threads)
            self._news += [] if self._at_once else ["Compiling the gradient step in the background."]
        while self._at_once and self._build and not self._build.ended(wait_s=0.1):
            self._heartbeat()
        if self._build and self._build.ended():
            build, self._build = self._build, None
            build.finish()
        if folder.exists():
            self._load(shape, folder, arguments)

    def _load(self, shape: _Shape, folder: Path, arguments: Arguments) -> None:
        """A library that fails is removed from the cache, and may be built anew once."""
        os.utime(folder)
        try:
            compiled = CompiledStep(self._algorithm, arguments, folder)
        except Exception as error:  # a damaged file, or a change in the private loader of torch
            shutil.rmtree(folder, ignore_errors=True)
            problem = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
            if shape.rejected:
                raise BuildFailed(f"the library is wrong: {problem}") from None
            shape.rejected = True
            self._news.append(f"A compiled gradient step was removed from the cache: {problem}.")
            return
        shape.settled = True
        if self._at_once or compiled.speed_up >= _LEAST_SPEED_UP:
            shape.fast, shape.unproven = compiled, None
            self._news.append(f"The gradient step is compiled, and {compiled.speed_up:.1f} times as fast.")

    def _pays(self, shape: _Shape) -> bool:
        saved_s = min(_SAVED_SHARE * shape.spent_s, _MOST_SAVED_S * shape.calls)
        matters = shape.spent_s > _LEAST_EVIDENCE_S and saved_s > shape.spent_s * (1 - 1 / _LEAST_SPEED_UP)
        return matters and saved_s * self._left() > _COMPILE_S
