"""Running a function of tensors again without its Python, its autograd or its allocations.

For a small network those cost more than the arithmetic. This is what a CUDA graph does for a GPU.
It rests on private parts of torch, so ask `tapes_work` first, and check each tape against the plain call.
"""

import contextlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tag, Tensor

from asyncrl.models.tensors import memory_of

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:
    TorchDispatchMode = object  # type: ignore[assignment, misc]

_UNREPEATABLE = ("data_dependent_output", "dynamic_output_shape", "inplace_view")
_COPIES = {"to", "_to_copy", "clone", "contiguous"}
_CONSTANTS = {"ones_like", "zeros", "zeros_like", "new_zeros", "scalar_tensor"}


class Tape(TorchDispatchMode):
    """Records the kernels that run inside its `with`. `play` runs them again, reading and writing the same memory.

    So whatever varies must be a tensor that is changed in place. The tape is `spoiled` if a value reached Python or
    a shape, or if its results would hold over `most_bytes`.
    """

    def __init__(self, most_bytes: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.spoiled, self._room = False, most_bytes
        self._calls: list[Callable[[], object]] = []
        self._no_autograd = torch.inference_mode()

    def play(self) -> None:
        with self._no_autograd:
            for call in self._calls:
                call()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler just to switch it off, which takes over a second

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        try:
            self.spoiled = self.spoiled or self._room < 0 or any(getattr(Tag, x) in op.tags for x in _UNREPEATABLE)
            if not self.spoiled:
                self._note(result, op, args, kwargs)
        except Exception:  # the call itself has worked, and only its recording is lost
            self.spoiled = True
        if self.spoiled:
            self._calls.clear()
        return result

    def _note(self, result: Any, op: Any, args: Any, kwargs: Any) -> None:
        if op._schema.is_mutable:
            name, owner = op.overloadpacket.__name__, torch if "out" in kwargs else Tensor
            method = getattr(owner, name, op) if Tag.pointwise in op.tags or name == "addmm_" else op
            self._calls.append(partial(method, *args, **kwargs))
        elif made := {memory_of(x) for x in _tensors(result) if x.numel()} - set(map(memory_of, _tensors(args))):
            # Otherwise it is a view, which stays valid.
            self._room -= sum(x.nbytes for x in _tensors(result) if memory_of(x) in made)
            self._calls.append(_writing_into(result, op, args, kwargs))


@cache
def tapes_work() -> bool:
    """Whether this torch replays a small function, and notices a value that reaches Python."""

    def function(x: Tensor) -> Tensor:
        return (x @ x.T).add_(1).clone()

    try:
        x = torch.ones(2, 3, device="cpu")
        with Tape(1000) as tape:
            result = function(x)
        with Tape(1000) as leaking:
            x.sum().item()
        x[0] = 2
        tape.play()
        return leaking.spoiled and not tape.spoiled and result.equal(function(x))
    except Exception:
        return False


def _writing_into(result: Any, op: Any, args: Any, kwargs: Any) -> Callable[[], object]:
    """The quickest call that fills `result` as `op` did. torch's Python functions are quicker than its operators."""
    name = op.overloadpacket.__name__
    if name in _COPIES or name in _CONSTANTS:
        return partial(result.copy_, args[0] if name in _COPIES else result.clone())
    if (found := _with_output(op)) and not name.endswith("_loss"):  # a loss would resize what it writes into
        operator, keyword = found
        for function in (getattr(torch, name, None) or getattr(torch._C._nn, name, operator), operator):
            with contextlib.suppress(TypeError, RuntimeError):
                if function(*args, **kwargs, **{keyword: torch.empty_like(result)}).equal(result):
                    return partial(function, *args, **kwargs, **{keyword: result})
    targets = _tensors(result)

    def compute_and_copy() -> None:
        for target, value in zip(targets, _tensors(op(*args, **kwargs)), strict=True):
            target.copy_(value)

    return compute_and_copy


@cache
def _with_output(op: Any) -> tuple[Any, str] | None:
    """The form of an operator that takes one more argument to write into, and that argument's name."""
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments]
    for other in (getattr(op.overloadpacket, key) for key in op.overloadpacket.overloads()):
        arguments = other._schema.arguments
        if [(argument.name, str(argument.type)) for argument in arguments[:-1]] == wanted and arguments[-1].is_out:
            return other, arguments[-1].name
    return None


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in (values if isinstance(values, list | tuple) else [values]) if isinstance(x, Tensor)]
