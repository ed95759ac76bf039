"""Optional dependencies."""

from importlib.util import find_spec

from asyncrl.errors import ConfigError

_MODULES = {
    "tensorboard": ["tensorboard"],
    "video": ["imageio", "imageio_ffmpeg"],
    "onnx": ["onnx", "onnxscript"],
    "ray": ["ray"],
    "search": ["optuna"],
}


def require(extra: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        raise ConfigError(f"This needs asyncrl's `{extra}` extra. In its checkout: pip install '.[{extra}]'")
