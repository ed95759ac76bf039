"""Recording an episode."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.envs.local import LocalEnvs
from asyncrl.errors import ConfigError, Phase


class Recorder:
    """Frames go to ffmpeg as they come, each under a deadline of its own. The file appears only when it is whole."""

    def __init__(self, envs: LocalEnvs, env: Any, path: Path) -> None:
        if getattr(env, "render_mode", "rgb_array") != "rgb_array" or not hasattr(env, "render"):
            raise ConfigError("This env offers no rgb_array rendering, so no video can be made of it.")
        import imageio.v2 as imageio

        self._envs, self._env, self._path = envs, env, path
        self._partial = path.with_name(f".{path.stem}.partial{path.suffix}")
        fps = getattr(env, "metadata", {}).get("render_fps") or 30
        codec = {".gif": "gif", ".webm": "libvpx-vp9"}.get(path.suffix, "libx264")
        colours = "rgb8" if path.suffix == ".gif" else "yuv420p"
        options: dict[str, Any] = {"format": "FFMPEG", "fps": fps, "codec": codec, "pixelformat": colours}
        self._writer = imageio.get_writer(self._partial, macro_block_size=2, **options)

    def capture(self) -> None:
        frame = self._envs.call(Phase.RENDER, -1, self._env.render)
        if np.ndim(frame) != 3:
            raise ConfigError("The env's render() gave no picture. Build it with render_mode='rgb_array'.")
        self._writer.append_data(np.asarray(frame))

    def finish(self) -> None:
        self._envs.heartbeat.enter(Phase.SAVE)
        self._writer.close()
        self._partial.replace(self._path)
