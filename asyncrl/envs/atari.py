"""Atari games as they are usually trained on, after Mnih et al. (2015) and OpenAI's Baselines."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from asyncrl.envs.shaping import LIFE_LOST, Shaping
from asyncrl.errors import ConfigError
from asyncrl.rollout.data import Array

_USUAL_SKIP = 4
#: Arguments of ALE's vector env that say how it runs, and not what the task is.
_VECTOR_ONLY = ("num_threads", "batch_size", "thread_affinity_offset", "autoreset_mode")


@dataclass(frozen=True)
class Protocol:
    """What `env.kwargs` may change. The names are those of ALE's vector env."""

    frameskip: Any = _USUAL_SKIP
    maxpool: bool = True
    grayscale: bool = True
    img_height: int = 84
    img_width: int = 84
    stack_num: int = 4
    noop_max: int = 30
    use_fire_reset: bool = True
    episodic_life: bool = True
    life_loss_info: bool = False
    reward_clipping: bool = True

    def __post_init__(self) -> None:
        match self.frameskip:
            case int(frames) if frames > 0:
                pass
            case [int(low), int(high)] if 0 < low < high:
                pass
            case other:
                raise ConfigError(f"env.kwargs.frameskip is {other!r}. Give a count, or [low, high] to draw one.")
        for name, least in (("img_height", 1), ("img_width", 1), ("stack_num", 1), ("noop_max", 0)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ConfigError(f"env.kwargs.{name} is {value!r}. Give a whole number of at least {least}.")


def is_atari(source: object) -> bool:
    return isinstance(source, EnvSpec) and source.entry_point == "ale_py.env:AtariEnv"


def split_arguments(spec: EnvSpec, arguments: dict[str, Any]) -> tuple[Protocol, dict[str, Any]]:
    """The protocol, and the arguments for the emulator under it."""
    names = [field.name for field in fields(Protocol)]
    # A NoFrameskip id leaves the skipping to its wrappers.
    skip = _USUAL_SKIP if spec.kwargs.get("frameskip", 1) == 1 else spec.kwargs["frameskip"]
    protocol = Protocol(**{"frameskip": skip, **{name: arguments[name] for name in names if name in arguments}})
    rest = {name: value for name, value in arguments.items() if name not in (*names, *_VECTOR_ONLY)}
    return protocol, {**rest, "frameskip": 1, "obs_type": "ram"}  # the cheapest observation, as it is not used


class Atari(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Its episodes are whole games, with true scores. `shaping` says how a learner is to see them."""

    def __init__(self, env: Any, protocol: Protocol) -> None:
        super().__init__(env)
        try:
            import cv2
        except ImportError:
            raise gymnasium.error.DependencyNotInstalled("opencv-python-headless is not installed.") from None
        from ale_py import Action

        cv2.setNumThreads(1)
        self._protocol, self._ale = protocol, env.unwrapped.ale
        self.shaping = Shaping(protocol.reward_clipping, protocol.episodic_life or protocol.life_loss_info)
        colours, size = () if protocol.grayscale else (3,), (protocol.img_width, protocol.img_height)
        self._shrink = partial(cv2.resize, dsize=size, interpolation=cv2.INTER_AREA)
        self._grab = self._ale.getScreenGrayscale if protocol.grayscale else self._ale.getScreenRGB
        self._screens = np.zeros((2, *self._ale.getScreenDims(), *colours), np.uint8)
        self._stack = np.zeros((protocol.stack_num, protocol.img_height, protocol.img_width, *colours), np.uint8)
        self.observation_space = gymnasium.spaces.Box(0, 255, self._stack.shape, np.uint8)
        # Some games stand still until FIRE is pressed, and a few until the stick is moved as well.
        actions = self._ale.getMinimalActionSet()
        self._idle, self._serve = Action.NOOP, []
        if protocol.use_fire_reset and Action.FIRE in actions:
            self._serve = actions[actions.index(Action.FIRE) :][:2]
        self._score = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        most = self._protocol.noop_max
        idle_frames = int(self.np_random.integers(1, most + 1)) if most else 0
        self._score = sum(self._ale.act(self._idle) for _ in range(idle_frames))
        self._start_life(self._serve)
        return self._stack, self._with_counters(info)

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        ale, lives = self._ale, self._ale.lives()
        self._repeat(lambda: self.env.step(action)[1])
        # Some games show no lives left for a few frames before they are over.
        life_lost = 0 < ale.lives() < lives and not ale.game_over()
        if life_lost and self.shaping.ends_at_lost_life:
            self._start_life([self._idle, *self._serve])
        else:
            self._stack = np.concatenate([self._stack[1:], self._frame()[None]])
        reward, self._score = float(self._score), 0.0
        info = self._with_counters({LIFE_LOST: life_lost})
        return self._stack, reward, ale.game_over(with_truncation=False), ale.game_truncated(), info

    def _start_life(self, presses: list[Any]) -> None:
        self._keep_one_screen()
        for press in presses:
            self._repeat(partial(self._ale.act, press))
        self._stack = np.stack([self._frame()] * len(self._stack))

    def _repeat(self, play_frame: Callable[[], Any]) -> None:
        """Play one step's frames, and keep the last two screens."""
        skip = self._protocol.frameskip
        frames = skip if isinstance(skip, int) else int(self.np_random.integers(*skip))
        pooled = frames > 1 and self._protocol.maxpool
        for left in reversed(range(frames)):
            self._score += play_frame()
            if self._ale.game_over() or not (left or pooled):
                return self._keep_one_screen()
            if left < 2:
                self._grab(self._screens[left])
        return None

    def _keep_one_screen(self) -> None:
        self._grab(self._screens[0])
        self._screens[1] = 0

    def _frame(self) -> Array:
        """The brighter of two screens, since many games draw a thing only in every other frame."""
        frame: Array = self._shrink(np.maximum(*self._screens))
        return frame

    def _with_counters(self, info: dict[str, Any]) -> dict[str, Any]:
        ale = self._ale
        frames = {"frame_number": ale.getFrameNumber(), "episode_frame_number": ale.getEpisodeFrameNumber()}
        return {**info, **frames, "lives": ale.lives()}


def make_first_edition(spec: EnvSpec, arguments: dict[str, Any]) -> Any:
    """The frames that runs of format 1 were trained on. Lives and rewards are left as they are."""
    env = gymnasium.make(spec, disable_env_checker=True, **{"frameskip": 1, **arguments})
    skip = _USUAL_SKIP if arguments.get("frameskip", 1) == 1 else 1
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env, frame_skip=skip), 4)
