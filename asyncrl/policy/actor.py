"""A copy of the model that follows the published weights."""

from collections.abc import Mapping

import torch

from asyncrl.algorithms import load_algorithm
from asyncrl.config import Config
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.visible import Visible
from asyncrl.models.precision import set_precision
from asyncrl.models.replayable import is_replayable
from asyncrl.models.tensors import CPU
from asyncrl.policy.gpu_runner import GpuRunner
from asyncrl.policy.runner import ModelRunner
from asyncrl.rollout.data import Array
from asyncrl.rollout.weights import WeightBoard

_NOISE_ROWS = 4096


class Actor:
    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        board: WeightBoard,
        seed: int,
        device: torch.device = CPU,
        prefix: str = "",
    ) -> None:
        """`prefix` starts the names of its weights, on a board that holds those of several policies."""
        kind, config = load_algorithm(config)
        self._model = kind.build_model(config, spaces).to(device).eval().requires_grad_(False)
        if device.type == "cuda":
            set_precision(self._model, config.learner.precision)
        self._tensors = self._model.state_dict(prefix=prefix)
        self._visible = Visible(spaces, config.model.critic_only).pick if config.model.critic_only else None
        self._board = board
        self._run_model: GpuRunner | ModelRunner
        if device.type == "cuda" and config.learner.compile is True:
            self._run_model = GpuRunner(self._model, device)
        else:
            self._run_model = ModelRunner(self._model, device, taped=is_replayable(self._model))
        self._generator = torch.Generator().manual_seed(seed)
        self._noise, self._used = torch.empty(0).numpy(), 0
        self._version, self._pinned = 0, False

    def pin(self, version: int | None) -> None:
        """Act with exactly this version from now on, or with None follow the latest."""
        self._pinned = version is not None
        if self._pinned and version != self._version:
            self._version = self._board.read(self._load, version)

    def act(self, obs: list[Array], state: Array, envs: Array) -> tuple[Array, Array, Array, int]:
        """Sample for N envs. Returns raw actions, their distribution, the next state and the policy version."""
        if not self._pinned and self._version != self._board.latest:
            self._version = self._board.read(self._load)
        start, end = self._used, self._used + len(state)
        if end > len(self._noise):
            # Drawn in bulk: a call to the generator costs more than a small network's whole forward pass.
            self._noise = self._model.noise(max(_NOISE_ROWS, len(state)), self._generator).numpy()
            start, end = 0, len(state)
        self._used = end
        if self._visible:
            obs = self._visible(obs)
        actions, behaviour, memory = self._run_model(obs, state, envs, self._noise[start:end])
        return actions, behaviour, memory, self._version

    def _load(self, weights: Mapping[str, Array]) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(torch.from_numpy(weights[name]))
