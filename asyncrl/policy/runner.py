"""A model's `act`, on arrays."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.base import Model
from asyncrl.models.tape import Tape
from asyncrl.models.tensors import to_tensor
from asyncrl.rollout.data import Array

#: Beyond this, a call is mostly arithmetic, which a tape does not shorten.
_TAPE_BYTES = 1 << 19
_MOST_TAPES = 128
#: Starting and ending a recording sets and restores flags that all of torch's threads share.
_RECORDING = threading.Lock()


class ModelRunner:
    """With `taped`, the first call with each number of rows is recorded, and later ones replay it."""

    def __init__(self, model: Model, device: torch.device, *, taped: bool) -> None:
        self._model, self._device, self._taped = model, device, taped and device.type == "cpu"
        self._tapes: dict[tuple[int, bool], tuple[Tape, list[Array], list[Array]] | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tapes": {}}  # in a copy, the arrays would no longer be the tensors' memory

    def __call__(self, obs: list[Array], state: Array, envs: Array, noise: Array | None) -> list[Array]:
        """Raw actions, their distribution and the next state. The next call may overwrite them."""
        key, given = (len(envs), noise is None), (*obs, state, envs) if noise is None else (*obs, state, envs, noise)
        if recorded := self._tapes.get(key):
            tape, inputs, outputs = recorded
            for fixed, array in zip(inputs, given, strict=True):
                fixed[...] = array
            tape.play()
            return outputs
        if not self._taped or key in self._tapes or len(self._tapes) >= _MOST_TAPES:
            return [x.cpu().numpy() for x in self._act([to_tensor(array, self._device) for array in given], len(obs))]
        tensors = [to_tensor(np.array(array)) for array in given]
        with _RECORDING, Tape(_TAPE_BYTES) as tape:
            results = self._act(tensors, len(obs))
        outputs = [x.numpy() for x in results]
        self._tapes[key] = None if tape.spoiled else (tape, [x.numpy() for x in tensors], outputs)
        return outputs

    def _act(self, tensors: list[Tensor], leaves: int) -> tuple[Tensor, Tensor, Tensor]:
        state, envs, *noise = tensors[leaves:]
        with torch.inference_mode():
            return self._model.act(tensors[:leaves], state, noise[0] if noise else None, envs)
