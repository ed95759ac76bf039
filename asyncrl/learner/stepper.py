"""Running an algorithm's gradient steps: plainly at first, and compiled once that pays."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asyncrl.algorithms import Algorithm
from asyncrl.algorithms.base import Terms
from asyncrl.config import Config
from asyncrl.config.algorithms import BUILT_IN, AlgoConfig
from asyncrl.errors import ConfigError
from asyncrl.files import own_digest
from asyncrl.learner.arguments import Arguments, Signature, copied, tensors_in
from asyncrl.learner.builds import NOT_BAKED_IN, Build, BuildFailed, folder_for, has_compiler, prune
from asyncrl.learner.compiler import CompiledStep

_LOOK_EVERY = 16
#: Shapes that make up less of the calls, as those of batches with a truncation often do, stay uncompiled.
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
    plain_s: float = 0.0
    fast: Callable[[list[Tensor]], Terms] | None = None
    folder: Path | None = None
    settled: bool = False


def wants_stepper(config: Config, device: torch.device) -> bool:
    """Refuses `learner.compile=true` where it cannot be honoured."""
    obstacles = {
        "your own algorithm": config.algo.name not in BUILT_IN,
        "model.encoder": config.model.encoder is not None,
        "model.memory": config.model.memory != "none",
        "an Apple GPU": device.type == "mps",
        "a machine that has no C++ compiler (g++, or $CXX)": device.type == "cpu" and not has_compiler(),
    }
    obstacle = next((name for name, applies in obstacles.items() if applies), None)
    if config.learner.compile == "background":  # when it would take over depends on timing
        return not obstacle and device.type == "cpu" and not config.deterministic
    if config.learner.compile and obstacle:
        raise ConfigError(f"learner.compile=true does not work with {obstacle}. Leave it unset.")
    return config.learner.compile


class Stepper:
    """Takes the place of `algorithm.step`."""

    def __init__(
        self, algorithm: Algorithm[Any, Any], heartbeat: Callable[[], None], left: Callable[[], float]
    ) -> None:
        """`left` is the training that remains, as a multiple of what this process has done."""
        self._algorithm, self._heartbeat, self._left = algorithm, heartbeat, left
        self._at_once = algorithm.config.learner.compile is True
        self._build: Build | None = None
        self._failed = False
        self._news: list[str] = []
        self._forget()
        own_digest()
        prune()

    def retune(self, before: AlgoConfig, after: AlgoConfig) -> None:
        if before.model_dump(exclude=NOT_BAKED_IN) != after.model_dump(exclude=NOT_BAKED_IN):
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
        self._calls += 1
        if shape.fast is not None:
            self._heartbeat()
            return shape.fast(tensors)
        start = time.perf_counter()
        terms = {name: term.detach() for name, term in self._algorithm.gradient_step(*arguments).items()}
        shape.calls, shape.plain_s = shape.calls + 1, shape.plain_s + time.perf_counter() - start
        due = shape.calls % _LOOK_EVERY == 0 and shape.calls >= _LEAST_SHARE * self._calls
        if due and not shape.settled and not self._failed:
            self._improve(shape, signature, arguments)
        return terms

    def _improve(self, shape: _Shape, signature: Signature, arguments: Arguments) -> None:
        if self._algorithm.device.type == "cuda":
            shape.fast = _CudaGraph(self._algorithm, arguments)
            return
        try:
            self._compile(shape, signature, arguments)
        except (BuildFailed, OSError, RuntimeError, ValueError) as error:
            if self._at_once:
                raise ConfigError(f"learner.compile is true, but {error}.") from None
            self._failed = True
            self._news.append(f"The gradient step stays uncompiled: {error}.")

    def _compile(self, shape: _Shape, signature: Signature, arguments: Arguments) -> None:
        folder = shape.folder = shape.folder or folder_for(self._algorithm, signature)
        if self._build is None and not folder.exists() and (self._at_once or self._pays(shape)):
            self._build = Build(self._algorithm, arguments, folder)
            self._news += [] if self._at_once else ["Compiling the gradient step in the background."]
        while self._at_once and self._build and not self._build.ended(wait_s=0.1):
            self._heartbeat()
        if self._build and self._build.ended():
            build, self._build = self._build, None
            build.finish()
        if folder.exists():
            os.utime(folder)
            compiled, shape.settled = CompiledStep(self._algorithm, folder), True
            if self._at_once or compiled.speed_up >= _LEAST_SPEED_UP:
                shape.fast = compiled
                self._news.append(f"The gradient step is compiled, and {compiled.speed_up:.1f} times as fast.")

    def _pays(self, shape: _Shape) -> bool:
        saved_s = min(_SAVED_SHARE * shape.plain_s, _MOST_SAVED_S * shape.calls)
        matters = shape.plain_s > _LEAST_EVIDENCE_S and saved_s > shape.plain_s * (1 - 1 / _LEAST_SPEED_UP)
        return matters and saved_s * self._left() > _COMPILE_S


class _CudaGraph:
    """The step's kernels, recorded once on fixed inputs and then launched together. Recording runs none of them."""

    def __init__(self, algorithm: Algorithm[Any, Any], arguments: Arguments) -> None:
        fixed = copied(arguments)
        self._inputs, self._graph = tensors_in(fixed), torch.cuda.CUDAGraph()
        with torch.cuda.device(algorithm.device), torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._terms = {name: term.detach() for name, term in algorithm.gradient_step(*fixed).items()}

    def __call__(self, tensors: list[Tensor]) -> Terms:
        for fixed, given in zip(self._inputs, tensors, strict=True):
            fixed.copy_(given)
        self._graph.replay()
        return {name: term.clone() for name, term in self._terms.items()}
