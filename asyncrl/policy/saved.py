"""A trained policy, loaded from a checkpoint."""

from __future__ import annotations

import io
import pickle
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from asyncrl.algorithms import load_algorithm
from asyncrl.config.algorithms import BUILT_IN
from asyncrl.config.sources import from_text
from asyncrl.config.validate import validate
from asyncrl.envs.actions import ActionDecoder, with_python_ints
from asyncrl.envs.observations import Observations
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import BadData, CheckpointError
from asyncrl.models.tensors import CPU
from asyncrl.policy.runner import ModelRunner
from asyncrl.policy.upgrade import upgraded
from asyncrl.rollout.data import Array
from asyncrl.storage.checkpoints import Checkpoint


def read_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The algorithm's state. Nothing in the file is run as code."""
    try:
        tensors: dict[str, torch.Tensor] = torch.load(io.BytesIO(checkpoint.state), "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise CheckpointError(f"{checkpoint.path} holds something other than tensors, and was not loaded.") from None
    return tensors


def code_in(settings: dict[str, Any]) -> list[str]:
    """What building the model from these stored settings would import."""
    names = (settings["algo"]["name"], settings["model"]["encoder"])
    return [name for i, name in enumerate(names) if name is not None and (i or name not in BUILT_IN)]


class _Turn(threading.Semaphore):
    """A lock that does not keep its owner from being copied."""

    def __reduce__(self) -> tuple[type[_Turn], tuple[()]]:
        return _Turn, ()


class Policy:
    """Acts for one env: raw observations in, actions that the env accepts out. Threads take turns."""

    def __init__(
        self, checkpoint: Checkpoint, *, trust_code: bool = False, encoder: str | Callable[..., Any] | None = None
    ) -> None:
        saved = from_text(checkpoint.meta["config"])
        algo, model = saved["algo"], {**saved["model"], "encoder": encoder or saved["model"]["encoder"]}
        if not trust_code and (named := [name for name in code_in(saved) if not encoder or name == algo["name"]]):
            raise CheckpointError(
                f"{checkpoint.path} uses {' and '.join(map(str, named))}, and loading it would run that code. "
                "If you trust it, pass trust_code=True."
            )
        env = {"count": saved["env"]["count"]}
        kind, config = load_algorithm(validate({"env": env, "algo": algo, "model": model}, needs_env=False))
        # Where envs explore differently, it samples as the middle one does.
        self._as_env = np.array([config.env.count // 2])
        self.spaces = Spaces(checkpoint.meta["spaces"])
        with torch.random.fork_rng([]), CPU:  # the caller's random stream and default device are not ours
            self.model = kind.build_model(config, self.spaces).float().eval().requires_grad_(False)
        tensors = upgraded(read_tensors(checkpoint), self.model.state_dict(prefix="model.")).items()
        self.model.load_state_dict({k.removeprefix("model."): v for k, v in tensors if k.startswith("model.")})
        self._observations, self._decode = Observations(self.spaces), ActionDecoder(self.spaces)
        self._rows, self._run_model = self.spaces.new_rows(1), ModelRunner(self.model, CPU, taped=config.built_in)
        self._generator, self._turn = torch.Generator(), _Turn()
        self._generator.seed()
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Call between episodes: it clears the memory. A seed makes sampled actions repeat."""
        self._state = np.zeros((1, self.model.state_size), np.float32)
        if seed is not None:
            self._generator.manual_seed(seed)

    def act(self, observation: Any, mask: Any = None, sample: bool = False, *, reward: float = 0.0) -> Any:
        """The most likely action, or with `sample` a drawn one.

        A policy that was trained with masks needs `mask`, unless the observation holds it. One that was trained
        with `model.feed_previous` reads `reward`, the reward for its last action.
        """
        if mask is None and self.spaces.mask == "observation" and isinstance(observation, Mapping):
            mask = observation.get("action_mask")
        if (mask is None) != (self.spaces.mask is None):
            trained = "with action masks, so pass mask=" if mask is None else "without action masks, so pass none"
            raise ValueError(f"This policy was trained {trained}.")
        with self._turn, torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
            try:
                self._observations.write(observation, self._rows, 0)
                if mask is not None:
                    self._observations.write_mask(mask, self._rows, 0)
                if problem := self._observations.first_non_finite(self._rows):
                    raise BadData(problem[1])
            except BadData as error:
                raise ValueError(str(error)) from None
            return with_python_ints(self.act_on_rows(self._rows, sample, reward))

    def act_on_rows(self, rows: list[Array], sample: bool, reward: float) -> Any:
        """`act`, for an observation that has been checked and laid out as rollouts store it."""
        if self.model.state_size:
            self._state[0, -1] = float(reward)
        noise = self.model.noise(1, self._generator).numpy() if sample else None
        actions, _, self._state = self._run_model(rows, self._state, self._as_env, noise)
        self.last_raw_action = actions
        return self._decode(actions)[0]
