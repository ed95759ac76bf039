"""Which networks and algorithms may be recorded once and replayed, without their Python running again."""

from torch import nn

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Flatten, nn.Unflatten
_WEIGHTED = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm
_ACTIVATIONS = nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Softplus
_POOLS = nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d
_STATELESS = {*_CONTAINERS, *_WEIGHTED, *_ACTIVATIONS, *_POOLS}


def is_replayable(root: nn.Module) -> bool:
    """Whether every module in it is a pure function of tensors: ours, a known layer, or one whose class says so."""
    return all(_is_known(module) and not _is_patched(module) for module in root.modules())


def _is_known(module: nn.Module) -> bool:
    kind = type(module)
    if kind in (nn.LSTM, nn.GRU):
        return not module.dropout
    # A subclass may add state or branches, so it does not inherit the promise.
    return kind in _STATELESS or kind.__module__.startswith("asyncrl.") or vars(kind).get("replayable") is True


def _is_patched(module: nn.Module) -> bool:
    """Whether it has a hook, or a method that was replaced on this one object."""
    return any(
        value if name.endswith("_hooks") else callable(getattr(type(module), name, None))
        for name, value in vars(module).items()
    )
