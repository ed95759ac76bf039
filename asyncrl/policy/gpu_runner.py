"""A model's `act` on a GPU, as one launch that copies in, computes and copies out."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.base import Model
from asyncrl.models.graph import capture
from asyncrl.models.tensors import to_tensor
from asyncrl.rollout.data import Array

_FEWEST_ROWS = 8


class GpuRunner:
    """Like `ModelRunner`, always with noise. Rows are padded to a power of two, so that a few graphs serve all."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model, self._device = model, device
        self._graphs: dict[int, _Graph] = {}

    def __call__(self, obs: list[Array], state: Array, envs: Array, noise: Array) -> list[Array]:
        given, rows = (*obs, state, noise, envs), max(_FEWEST_ROWS, 1 << (len(envs) - 1).bit_length())
        if rows not in self._graphs:
            # Spare rows repeat real ones, since zeros may lie outside a space.
            padded = [np.resize(array, (rows, *array.shape[1:])) for array in given]
            self._graphs[rows] = _Graph(self._model, self._device, padded)
        return self._graphs[rows].run(given)


class _Graph:
    def __init__(self, model: Model, device: torch.device, examples: list[Array]) -> None:
        self._model, self._device = model, device
        self._sent = [_pinned(to_tensor(array)) for array in examples]
        self._received = [_pinned(result) for result in self._act()]  # which also lets cuDNN set itself up
        self._play, _ = capture(self._act_and_copy, device)
        self._inputs, self._outputs = ([x.numpy() for x in side] for side in (self._sent, self._received))

    def run(self, given: tuple[Array, ...]) -> list[Array]:
        rows = len(given[0])
        for fixed, array in zip(self._inputs, given, strict=True):
            fixed[:rows] = array
        with torch.cuda.device(self._device):
            self._play()
            torch.cuda.current_stream().synchronize()
        return [output[:rows] for output in self._outputs]

    @torch.no_grad()
    def _act(self) -> Any:
        *obs, state, noise, envs = (x.to(self._device, non_blocking=True) for x in self._sent)
        return self._model.act(obs, state, noise, envs)

    def _act_and_copy(self) -> None:
        for received, result in zip(self._received, self._act(), strict=True):
            received.copy_(result.contiguous(), non_blocking=True)


def _pinned(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
