"""Turning an algorithm's gradient step into one native library. It runs in a process of its own."""

import json
import pickle
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asyncrl.algorithms import Algorithm, load_algorithm
from asyncrl.algorithms.base import Terms
from asyncrl.config import Config
from asyncrl.envs.spaces import Description, Spaces
from asyncrl.files import own_digest
from asyncrl.learner.fast.arguments import Arguments, tensors_in
from asyncrl.learner.fast.proof import FastStep, disagreement
from asyncrl.learner.fast.recorded import RecordedStep
from asyncrl.models.precision import set_precision
from asyncrl.models.tensors import memory_of

LIBRARY, FACTS = "step.so", "step.json"
_OPTIONS = {
    "aot_inductor.precompile_headers": False,
    "cpp_cache_precompile_headers": False,
    "cpp.vec_isa_ok": True,
    "compile_threads": 1,
}
_TIMED_CALLS = 20


@dataclass(frozen=True)
class Job:
    config: Config
    spaces: Description
    state: dict[str, Tensor]
    arguments: Arguments
    threads: int
    digest: str


class Mismatch(Exception):
    """A library does not do what the plain step does."""


class CompiledStep:
    """Takes the tensors of the step's arguments, and changes the algorithm's own tensors in place.

    Making one raises Mismatch unless the library takes the plain step on these arguments.
    """

    def __init__(self, algorithm: Algorithm[Any, Any], arguments: Arguments, folder: Path) -> None:
        facts = json.loads((folder / FACTS).read_text())
        self.speed_up: float = facts["speed_up"]
        self._names, self._roots = facts["names"], list(_roots(algorithm).values())
        offered = _inputs(algorithm, arguments)
        # The library checks nothing, and would read past the end of a smaller tensor.
        for name, expected in facts["inputs"].items():
            if (found := _form(offered[name]) if name in offered else "absent") != expected:
                raise Mismatch(f"its input {name} is {found}, expected {expected}")
        self._used = [list(offered).index(name) for name in facts["inputs"]]
        self._runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / LIBRARY), 1)
        if problem := disagreement(algorithm, arguments, self):
            raise Mismatch(problem)

    def __call__(self, tensors: list[Tensor]) -> Terms:
        offered = self._roots + tensors
        return dict(zip(self._names, self._runner.run([offered[i].contiguous() for i in self._used]), strict=True))


def main() -> None:
    job: Job = pickle.load(sys.stdin.buffer)
    folder = Path.cwd()
    if job.digest != own_digest():
        sys.exit("asyncrl's source has changed since the run started.")
    torch.set_num_threads(job.threads)
    torch.set_flush_denormal(True)
    kind, config = load_algorithm(job.config)
    spaces = Spaces(job.spaces)
    algorithm = kind(config, spaces, kind.build_model(config, spaces), lambda: None).train()
    algorithm.load_state_dict(job.state)
    set_precision(algorithm, config.learner.precision)
    facts = _compile(algorithm, job.arguments, folder / LIBRARY)
    (folder / FACTS).write_text(json.dumps({**facts, "speed_up": 1.0}))
    torch.set_num_threads(1)  # beside a running learner, several would be timed while they wait for a core
    compiled, tensors = CompiledStep(algorithm, job.arguments, folder), tensors_in(job.arguments)

    def seconds(step: FastStep) -> float:
        algorithm.load_state_dict(job.state)
        start = time.process_time()
        for _ in range(_TIMED_CALLS):
            step(tensors)
        return time.process_time() - start

    recorded = RecordedStep(algorithm, job.arguments)
    plain_s = seconds(recorded if recorded.repeatable else lambda _: algorithm.step(*job.arguments))
    fast_s = seconds(compiled)
    (folder / FACTS).write_text(json.dumps({**facts, "speed_up": plain_s / max(fast_s, 1e-9)}))


def _compile(algorithm: Algorithm[Any, Any], arguments: Arguments, library: Path) -> dict[str, Any]:
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    own, roots, tensors = [*algorithm.parameters(), *algorithm.buffers()], _roots(algorithm), tensors_in(arguments)
    names: list[str] = []

    def step(*_: Sequence[Tensor]) -> list[Tensor]:
        terms = algorithm.step(*arguments)  # the tracer knows its inputs by identity
        names[:] = terms
        return [term.detach() for term in terms.values()]

    traced = make_fx(step)(own, tensors)

    def on_roots(*inputs: Tensor) -> Any:
        """Parameters are views of the optimiser's vector. Unaware of that, the compiler could reorder its writes."""
        given = dict(zip(map(memory_of, roots.values()), inputs, strict=False))
        return traced([_view(given[memory_of(x)], x) for x in own], list(inputs[len(roots) :]))

    named = _inputs(algorithm, arguments)
    inputs = [tensor.detach() for tensor in named.values()]
    graph = make_fx(on_roots, tracing_mode="fake")(*inputs)
    graph.graph.eliminate_dead_code()
    places = list(graph.graph.find_nodes(op="placeholder"))
    used = [i for i, place in enumerate(places) if place.users]

    def on_used(*some: Tensor) -> Any:
        given = dict(zip(used, some, strict=True))
        return graph(*(given.get(i) for i in range(len(inputs))))

    examples = tuple(inputs[i] for i in used)
    # The learner changes its number of threads as it goes.
    options = {**_OPTIONS, "aot_inductor.output_path": str(library), "cpp.dynamic_threads": torch.get_num_threads() > 1}
    torch._inductor.aot_compile(make_fx(on_used, tracing_mode="fake")(*examples), examples, options=options)
    return {"names": names, "inputs": {name: _form(x) for i, (name, x) in enumerate(named.items()) if i in used}}


def _roots(algorithm: Algorithm[Any, Any]) -> dict[str, Tensor]:
    """The largest of the algorithm's tensors in each block of memory, by name."""
    own = sorted([*algorithm.named_parameters(), *algorithm.named_buffers()], key=lambda named: named[1].numel())
    return dict({memory_of(tensor): (name, tensor) for name, tensor in own}.values())


def _inputs(algorithm: Algorithm[Any, Any], arguments: Arguments) -> dict[str, Tensor]:
    """All that a library may read, by name."""
    return _roots(algorithm) | {f"argument {i}": tensor for i, tensor in enumerate(tensors_in(arguments))}


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def _view(root: Tensor, like: Tensor) -> Tensor:
    start = int(like.storage_offset())
    return root if root.shape == like.shape else root.flatten()[start : start + like.numel()].view(like.shape)
