"""Recording an episode."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.envs.layers import all_layers
from asyncrl.envs.local import LocalEnvs
from asyncrl.envs.vector import Single
from asyncrl.errors import ConfigError, Phase

_NO_PICTURES = "This env offers no rgb_array rendering, so no video can be made of it."


class Recorder:
    """Frames go to ffmpeg as they come, each under a deadline of its own. The file appears only when it is whole."""

    def __init__(self, envs: LocalEnvs, env: Any, path: Path) -> None:
        _ask_for_pictures(env)
        import imageio.v2 as imageio

        self._envs, self._env, self._path = envs, env, path
        self._partial = path.with_name(f".{path.stem}.partial{path.suffix}")
        fps = getattr(env, "metadata", {}).get("render_fps") or 30
        codec = {".gif": "gif", ".webm": "libvpx-vp9"}.get(path.suffix, "libx264")
        colours = "rgb8" if path.suffix == ".gif" else "yuv420p"
        options: dict[str, Any] = {"format": "FFMPEG", "fps": fps, "codec": codec, "pixelformat": colours}
        self._writer = imageio.get_writer(self._partial, macro_block_size=2, **options)

    def capture(self) -> None:
        try:
            frame = self._envs.call(Phase.RENDER, -1, self._env.render)
        except NotImplementedError:
            raise ConfigError(_NO_PICTURES) from None
        if np.ndim(frame) not in (2, 3):
            raise ConfigError(f"{_NO_PICTURES} If it can draw, build it with render_mode='rgb_array'.")
        self._writer.append_data(np.asarray(frame))

    def finish(self) -> None:
        self._envs.heartbeat.enter(Phase.SAVE)
        self._writer.close()
        self._partial.replace(self._path)


def _ask_for_pictures(env: Any) -> None:
    """A factory or a wrapper may have built its env with no `render_mode`. Most envs read it only when they draw."""
    if not hasattr(env, "render"):
        raise ConfigError(_NO_PICTURES)
    for part in (env.vector.parts or [env.vector.env]) if isinstance(env, Single) else [env]:
        inner = all_layers(part)[-1]
        if "rgb_array" in (getattr(inner, "metadata", None) or {}).get("render_modes", ()):
            with contextlib.suppress(AttributeError):  # it may be a property
                inner.render_mode = "rgb_array"
        elif getattr(inner, "render_mode", None) not in (None, "rgb_array"):
            raise ConfigError(_NO_PICTURES)
