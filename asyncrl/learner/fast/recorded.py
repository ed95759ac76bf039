"""A gradient step whose kernels are recorded once, on fixed inputs, and then only replayed."""

from typing import Any

from torch import Tensor

from asyncrl.algorithms import Algorithm
from asyncrl.algorithms.base import Terms
from asyncrl.learner.fast.arguments import Arguments, copied, tensors_in
from asyncrl.models.graph import capture
from asyncrl.models.tape import Tape
from asyncrl.models.tensors import copy_each

#: Beyond this, a step is nearly all arithmetic, which a tape does not shorten.
_TAPE_BYTES = 1 << 24


class RecordedStep:
    """Making one takes the step once. On a CPU it is a tape, and on CUDA a graph."""

    def __init__(self, algorithm: Algorithm[Any, Any], arguments: Arguments) -> None:
        fixed = copied(arguments)
        self._inputs = tensors_in(fixed)
        if algorithm.device.type == "cuda":
            try:
                self._play, terms = capture(lambda: algorithm.gradient_step(*fixed), algorithm.device)
            except RuntimeError:
                terms, self.repeatable = algorithm.gradient_step(*fixed), False
            else:
                self._play()
                self.repeatable = True
        else:
            with Tape(_TAPE_BYTES) as tape:
                terms = algorithm.gradient_step(*fixed)
            self._play, self.repeatable = tape.play, not tape.spoiled
        self._terms = {name: term.detach() for name, term in terms.items()}

    def __call__(self, tensors: list[Tensor]) -> Terms:
        copy_each(self._inputs, tensors)
        self._play()
        return self.last_terms()

    def last_terms(self) -> Terms:
        return {name: term.clone() for name, term in self._terms.items()}
