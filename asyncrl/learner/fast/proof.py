"""Comparing a fast form of the gradient step with the plain one, before it is trusted."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from asyncrl.algorithms import Algorithm
from asyncrl.algorithms.base import Terms
from asyncrl.learner.fast.arguments import Arguments, copied, tensors_in

FastStep = Callable[[list[Tensor]], Terms]
_TOLERANCE = 0.01
#: The schedule's own rate may be too small to show in the weights.
_LEARNING_RATE = 1e-3


def disagreement(algorithm: Algorithm[Any, Any], arguments: Arguments, fast: FastStep) -> str | None:
    """Take the step both ways, and say how `fast` differs, if it does. The algorithm is left as it was."""
    arguments = copied(arguments)
    arguments[0].fill_(_LEARNING_RATE)
    before = {name: tensor.clone() for name, tensor in algorithm.state_dict().items()}

    def outcome(step: Callable[[], Terms]) -> Terms:
        """The step's terms, and how far it moved each tensor."""
        try:
            terms = {name: _exact(term) for name, term in step().items()}
            return terms | {name: _exact(x) - _exact(before[name]) for name, x in algorithm.state_dict().items()}
        finally:
            algorithm.load_state_dict(before)

    expected = outcome(lambda: algorithm.gradient_step(*arguments))
    try:
        found = outcome(lambda: fast(tensors_in(arguments)))
    except Exception as error:
        return f"it raised {type(error).__name__}: {error}"
    for name, value in expected.items():
        rounding = 1e-6 * _exact(before[name]).norm() + 1e-8 if name in before else 1e-5
        if name not in found or not (found[name] - value).norm() <= _TOLERANCE * value.norm() + rounding:
            return f"it disagrees with the plain step in {name}"
    return None


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double().clone()
