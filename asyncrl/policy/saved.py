"""A trained policy, loaded from a checkpoint."""

import copy
import io
import pickle
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, Self

import numpy as np
import torch

from asyncrl.algorithms import load_algorithm
from asyncrl.config.algorithms import BUILT_IN
from asyncrl.config.sources import from_text
from asyncrl.config.validate import validate
from asyncrl.envs.actions import ActionDecoder, with_python_ints
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.visible import Visible
from asyncrl.errors import CheckpointError
from asyncrl.models.dueling import DuelingQ
from asyncrl.models.replayable import is_replayable
from asyncrl.models.tensors import CPU, to_tensor
from asyncrl.policy.critic import Critic
from asyncrl.policy.inputs import InputReader
from asyncrl.policy.runner import ModelRunner
from asyncrl.policy.upgrade import upgraded
from asyncrl.rollout.data import Array
from asyncrl.storage.checkpoints import Checkpoint


def read_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The algorithm's state. Nothing in the file is run as code."""
    try:
        tensors: dict[str, torch.Tensor] = torch.load(io.BytesIO(checkpoint.state), "cpu", weights_only=True)
    except pickle.UnpicklingError, RuntimeError, EOFError:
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
    """Raw observations in, actions that the env accepts out. Threads take turns."""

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
        self.critic_only = config.model.critic_only
        #: `spaces` without the keys that only the critic sees.
        self.acting_spaces = Visible(self.spaces, self.critic_only).spaces
        with torch.random.fork_rng([]), CPU:  # the caller's random stream and default device are not ours
            self.model = kind.build_model(config, self.spaces)
            self._critic = Critic(kind, config, self.spaces, self.model).float().eval().requires_grad_(False)
        tensors = upgraded(read_tensors(checkpoint), self._critic.state_dict())
        self.model.load_state_dict({k.removeprefix("model."): v for k, v in tensors.items() if k.startswith("model.")})
        self._critic.load(tensors)
        self._read, self._decode = InputReader(self.acting_spaces), ActionDecoder(self.spaces)
        self._read_whole = InputReader(self.spaces)
        self._run_model = ModelRunner(self.model, CPU, taped=is_replayable(self.model))
        self._generator, self._turn = torch.Generator(), _Turn()
        self._generator.seed()
        self.reset()

    def twin(self, seed: int) -> Self:
        """A policy with the same weights, and a memory and a random stream of its own."""
        other = copy.copy(self)
        other._generator = torch.Generator()
        other.reset(seed)
        return other

    def reset(self, seed: int | None = None) -> None:
        """Call between episodes: it clears the memory, also that of a batch. A seed makes sampled actions repeat."""
        self._state = np.zeros((1, self.model.state_size), np.float32)
        self._batch_state: Array | None = None
        if seed is not None:
            self._generator.manual_seed(seed)

    def act(self, observation: Any, mask: Any = None, sample: bool = False, *, reward: float = 0.0) -> Any:
        """The most likely action, or with `sample` a drawn one.

        A policy that was trained with masks needs `mask`, unless the observation holds it. One that was trained
        with `model.feed_previous` reads `reward`, the reward for its last action.
        """
        with self._turn, _no_autocast():
            return with_python_ints(self.act_on_rows(self._read.one(observation, mask), sample, reward))

    def act_batch(
        self, observations: Any, masks: Any = None, sample: bool = False, *, rewards: Any = 0.0, starts: Any = False
    ) -> Any:
        """`act` for a list of observations, or for a vector env's batch. The actions come in one array.

        Dict and Tuple actions come as a list for a list, and otherwise as a vector env takes them. With memory, each
        row follows its own episode from call to call, and `starts` marks the rows that begin a new one.
        """
        with self._turn, _no_autocast():
            rows = self._read.many(observations, masks)
            count = len(rows[0])
            raw = np.zeros((0, self.model.action_size), np.float32)
            if count:
                state = self._state_of_batch(count, rewards, starts)
                noise = self.model.noise(count, self._generator).numpy() if sample else None
                raw, _, state = self._run_model(rows, state, self._as_env.repeat(count), noise)
                self._batch_state = state.copy()
            if isinstance(observations, list) and "items" in self.spaces.action.description:
                return [with_python_ints(action) for action in self._decode(raw)]
            return self._decode.stacked(raw)

    def value(self, observation: Any, mask: Any = None, *, reward: float = 0.0) -> float:
        """The discounted return that the critic expects from here, in the env's own rewards.

        It needs the `model.critic_only` keys too. Only `dqn` needs a mask. With memory, ask before `act`.
        """
        if mask is None and self.spaces.mask and not isinstance(self._critic.model, DuelingQ):
            mask = np.ones(sum(self.spaces.choices), bool)
        with self._turn, _no_autocast(), torch.inference_mode():
            obs = [to_tensor(row) for row in self._read_whole.one(observation, mask)]
            return float(self._critic.forward(self._critic_inputs(obs), to_tensor(self._fed(reward))))

    def probabilities(self, observation: Any, mask: Any = None, *, reward: float = 0.0) -> Any:
        """How likely `act(..., sample=True)` is to take each action. With memory, ask before `act`.

        For Discrete that is one array, and for MultiDiscrete or MultiBinary a list with an array for each element.
        A Dict or Tuple keeps its nesting, with None for a Box.
        """
        if not self.spaces.choices:
            raise ValueError("This policy's actions are continuous, so none has a probability. Use sample=True.")
        with self._turn, _no_autocast(), torch.inference_mode():
            obs = [to_tensor(row) for row in self._read.one(observation, mask)]
            flat = self.model.choice_probabilities(obs, to_tensor(self._fed(reward)), to_tensor(self._as_env))[0]
        by_choice = iter(np.split(flat.numpy().astype(np.float64), np.cumsum(self.spaces.choices)))
        parts: list[Any] = []
        for leaf in self.spaces.action.leaves:
            own = None if leaf.kind == "Box" else [part / part.sum() for part in islice(by_choice, leaf.size)]
            parts.append(own[0] if own and leaf.kind == "Discrete" else own)
        return self.spaces.action.assemble(parts)

    def act_on_rows(self, rows: list[Array], sample: bool, reward: float) -> Any:
        """`act`, for an observation of `acting_spaces` that has been checked and laid out as rollouts store it."""
        noise = self.model.noise(1, self._generator).numpy() if sample else None
        actions, _, state = self._run_model(rows, self._fed(reward), self._as_env, noise)
        if self.model.state_size:
            self._state = state.copy()  # a batch of one would overwrite it
        self.last_raw_action = actions
        return self._decode(actions)[0]

    def _critic_inputs(self, obs: list[torch.Tensor]) -> list[torch.Tensor]:
        return obs

    def _fed(self, reward: float) -> Array:
        if self.model.state_size:
            self._state[0, -1] = float(reward)
        return self._state

    def _state_of_batch(self, count: int, rewards: Any, starts: Any) -> Array:
        state = self._batch_state
        if state is None or not self.model.state_size:
            return np.zeros((count, self.model.state_size), np.float32)
        if len(state) != count:
            raise ValueError(
                f"This policy's memory follows {len(state)} episodes, and the batch has {count}. To begin anew, call "
                "reset()."
            )
        state[:, -1] = rewards
        state[np.broadcast_to(np.asarray(starts, bool), count)] = 0
        return state


def _no_autocast() -> AbstractContextManager[Any]:
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()
