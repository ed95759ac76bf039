"""Stable-Baselines3's `Monitor`, for workers, which do not load torch."""

from typing import Any

import gymnasium


class EpisodeCounter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Unlike Gymnasium's `RecordEpisodeStatistics`, it takes an env that already gives `info["episode"]`."""

    _return, _length = 0.0, 0

    def reset(self, **arguments: Any) -> Any:
        self._return, self._length = 0.0, 0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._return += float(reward)
        self._length += 1
        if terminated or truncated:
            info = {**info, "episode": {"r": round(self._return, 6), "l": self._length}}
        return obs, reward, terminated, truncated, info
