"""A model's `act`, on arrays."""

import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.models.base import Model
from asyncrl.models.tape import Tape, tapes_work
from asyncrl.models.tensors import to_tensor
from asyncrl.rollout.data import Array

#: Beyond this, a call is mostly arithmetic, which a tape does not shorten.
_TAPE_BYTES = 1 << 19
_MOST_TAPES = 128
#: Starting and ending a recording sets and restores flags that all of torch's threads share.
_RECORDING = threading.Lock()
#: A tape, and the arrays that it reads and writes.
_Recording = tuple[Tape, list[Array], list[Array]]


class ModelRunner:
    """With `taped`, the first call with each number of rows is recorded.

    The second is made both ways. If they agree, later ones replay the tape.
    """

    def __init__(self, model: Model, device: torch.device, *, taped: bool) -> None:
        self._model, self._device = model, device
        with _RECORDING:
            self._taped = taped and device.type == "cpu" and tapes_work()
        self._tapes: dict[tuple[int, bool], _Recording | None] = {}
        self._unproven: dict[tuple[int, bool], _Recording] = {}

    def __getstate__(self) -> dict[str, Any]:
        # In a copy, the arrays would no longer be the tensors' memory.
        return {**vars(self), "_tapes": {}, "_unproven": {}}

    def __call__(self, obs: list[Array], state: Array, envs: Array, noise: Array | None) -> list[Array]:
        """Raw actions, their distribution and the next state. The next call may overwrite them."""
        key, given = (len(envs), noise is None), (*obs, state, envs) if noise is None else (*obs, state, envs, noise)
        if recording := self._tapes.get(key):
            return _replay(recording, given)
        if self._taped and key not in self._tapes and len(self._tapes) < _MOST_TAPES:
            return self._record(key, given, len(obs))
        results = [x.cpu().numpy() for x in self._act([to_tensor(array, self._device) for array in given], len(obs))]
        if (recording := self._unproven.pop(key, None)) and _agrees(recording, given, results):
            self._tapes[key] = recording
        return results

    def _record(self, key: tuple[int, bool], given: tuple[Array, ...], leaves: int) -> list[Array]:
        tensors = [to_tensor(np.array(array)) for array in given]
        with _RECORDING, Tape(_TAPE_BYTES) as tape:
            results = self._act(tensors, leaves)
        outputs = [x.numpy() for x in results]
        self._tapes[key] = None
        if not tape.spoiled:
            self._unproven[key] = tape, [x.numpy() for x in tensors], outputs
        return [x.copy() for x in outputs]  # the next call may pass one back, and must not see the replay change it

    def _act(self, tensors: list[Tensor], leaves: int) -> tuple[Tensor, Tensor, Tensor]:
        state, envs, *noise = tensors[leaves:]
        with torch.inference_mode():
            return self._model.act(tensors[:leaves], state, noise[0] if noise else None, envs)


def _replay(recording: _Recording, given: tuple[Array, ...]) -> list[Array]:
    tape, inputs, outputs = recording
    for fixed, array in zip(inputs, given, strict=True):
        fixed[...] = array
    tape.play()
    return outputs


def _agrees(recording: _Recording, given: tuple[Array, ...], expected: list[Array]) -> bool:
    try:
        pairs = zip(_replay(recording, given), expected, strict=True)
        return all(np.allclose(found, wanted, rtol=1e-4, atol=1e-6) for found, wanted in pairs)
    except Exception:
        return False
