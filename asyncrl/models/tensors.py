"""Moving arrays to a device."""

from typing import Any

import numpy as np
import torch

from asyncrl.errors import ConfigError
from asyncrl.rollout.data import Array

# torch has few kernels for wide unsigned integers, and Apple GPUs have no float64.
_CONVERTED: dict[np.dtype[Any], type] = {np.dtype(f"uint{bits}"): np.int64 for bits in (16, 32, 64)}
_CONVERTED_FOR_APPLE = _CONVERTED | {np.dtype("float64"): np.float32}
CPU = torch.device("cpu")


def to_tensor(array: Array, device: torch.device = CPU) -> torch.Tensor:
    """Pixels cross as bytes. On the CPU the tensor may share the array's memory."""
    converted = (_CONVERTED if device is CPU or device.type != "mps" else _CONVERTED_FOR_APPLE).get(array.dtype)
    tensor = torch.from_numpy(array if converted is None else array.astype(converted))
    return tensor if device is CPU else tensor.to(device)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In the widest floats that its device has."""
    return tensor.float() if tensor.is_mps else tensor.double()


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views."""
    return tensor.untyped_storage().data_ptr()


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    _in_place_on_each("copy_", targets, sources)


def lerp_each(targets: list[torch.Tensor], sources: list[torch.Tensor], weight: float) -> None:
    _in_place_on_each("lerp_", targets, sources, weight)


def _in_place_on_each(method: str, targets: list[torch.Tensor], sources: list[torch.Tensor], *more: float) -> None:
    """torch does this in one call, but under a private name."""
    if at_once := getattr(torch, f"_foreach_{method}", None):
        at_once(targets, sources, *more)
    else:
        for target, source in zip(targets, sources, strict=True):
            getattr(target, method)(source, *more)


def choose_device(name: str, *, large: bool) -> torch.device:
    """A named device must exist. `auto` takes a GPU only for a large model: a small one is faster on the CPU."""
    if name == "auto":
        found = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        name = found if large else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"learner.device is {name}, but torch {torch.__version__} finds {torch.cuda.device_count()} CUDA devices. "
            "Install a CUDA build of torch and its driver, or set learner.device=cpu."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("learner.device is mps, but torch finds no Apple GPU. Set learner.device=cpu.")
    return CPU if device.type == "cpu" else device
