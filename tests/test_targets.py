"""A target that is no ordinary env is adapted or named, with the user's line and with advice only where it fits."""

import inspect
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from asyncrl.envs.interface import accepts
from asyncrl.evaluation.video import Recorder
from asyncrl.process.serve import fault_from
from tests.driving import collect, local
from tests.envs import Plain
from tests.harness import QUICK, need

PAIR = spaces.Tuple([spaces.Discrete(2)] * 2)


def failure(source, **settings):
    """The fault of the first env's first step."""
    with pytest.raises(Exception) as caught:
        envs = local(source, **settings)
        env, rows = envs.open(0)
        envs.step(env, 0, rows)
    fault = fault_from(caught.value)
    assert "asyncrl/envs" not in fault.report().replace("\\", "/")
    return fault


def foreign(module, name):
    """Stands in for a library's class, of which only the name is looked at."""
    return type("Mine", (type(name, (), {"__module__": module}), Plain), {})


def make_env():
    return Plain()


class Bare(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}


def changed(**members):
    return type("Mine", (Bare,), members)


def step_and_set_a_mask(self, action):
    self.action_masks = [1, 0]
    return Bare.step(self, action)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (lambda: Plain, "returned the class Plain, and not an env. Call it: `return Plain()`"),
        (lambda: make_env, "returned a function, and not an env. Call it: `return make_env()`"),
        (lambda: None, "returned None"),
        (foreign("stable_baselines3.common.vec_env.base_vec_env", "VecEnv"), "Stable-Baselines3 VecEnv"),
        (foreign("pettingzoo.utils.env", "AECEnv"), "PettingZoo"),
        (foreign("dm_env._environment", "Environment"), "dm_env"),
        (wrappers.ClipAction, "is a wrapper"),
        (type("Mute", (Plain,), {"step": lambda self, action: None}), "step() returned None"),
        (type("Mute", (Plain,), {"reset": lambda self, seed: None}), "reset() returned None"),
        (lambda: wrappers.TransformReward(Plain(), lambda reward: [reward, 0]), "in a RewardWrapper"),
        (type("Deaf", (Plain,), {"step": lambda self: None}), "step() must take one argument"),
        (changed(reset=lambda self, seed, options: None), "seed=None, options=None"),
        (changed(action_masks=lambda self, state: None), "action_masks() must take no argument"),
        (changed(action_space=spaces.Discrete), "which is no space"),
        (changed(observation_space={"a": spaces.Discrete(2)}), "which is no space"),
        (changed(action_space=property(lambda self: self.typo)), "has no attribute 'typo'"),
        (changed(step=step_and_set_a_mask), "Set it in reset() as well"),
        (changed(observation_space=PAIR, reset=lambda self, seed: ((0, 1, 0), {})), "has 3 items, expected 2"),
    ],
)
def test_a_target_is_named_for_what_it_is(source, expected):
    report = failure(source).report()
    assert expected in report and "old gym" not in report


class Porting(gymnasium.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(), {}

    def step(self, action):
        return self.env.step(action, 0.1)


def test_annotations_may_name_types_that_are_never_imported():
    def factory(size: OnlyForTypeCheckers = 1, *, env_index: int = 0) -> OnlyForTypeCheckers: ...  # noqa: F821

    assert accepts(factory, "env_index") and not accepts(factory, "render_mode")


def test_an_env_need_only_fit_the_wrapper_around_it():
    odd = changed(reset=lambda self: 0, step=lambda self, action, seconds: Bare.step(self, action))
    strict = changed(reset=lambda self, seed, options: (0, {}))
    for source in (lambda: Porting(odd()), lambda: wrappers.TimeLimit(strict(), 5)):
        assert collect(local(source), 1, 8).rewards.sum() == 8


def test_a_stable_baselines3_vector_is_named_with_env_vector_too():
    kind = foreign("stable_baselines3.common.vec_env.base_vec_env", "VecEnv")
    assert "Stable-Baselines3 VecEnv" in failure(lambda num_envs: kind(), vector=True).detail


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"wrappers": ["gymnasium.wrappers:FrameStackObservation"]},
            """'env.wrappers=[{id: "gymnasium.wrappers:FrameStackObservation", kwargs: {stack_size: ...}}]'""",
        ),
        ({"wrappers": [{"id": wrappers.ClipReward, "kwargs": {"max_rewad": 1}}]}, "Did you mean max_reward?"),
        ({"wrappers": [lambda env: None]}, "returned None"),
        ({"wrappers": [wrappers.ClipReward], "vector": True}, "gymnasium.wrappers.vector:ClipReward"),
        ({"wrappers": [wrappers.vector.ClipReward]}, "wraps a vector env"),
        ({"vector": True, "max_episode_steps": 5}, "give env.max_episode_steps in env.kwargs"),
    ],
)
def test_a_wrapper_that_does_not_fit_says_what_to_type(settings, expected):
    fault = failure("CartPole-v1", **settings)
    assert fault.kind == "config" and expected in fault.detail


def test_a_package_that_registers_its_ids_in_its_envs_module_is_found_and_lists_them(tmp_path, monkeypatch):
    (tmp_path / "blocks").mkdir()
    (tmp_path / "blocks/__init__.py").touch()
    (tmp_path / "blocks/envs.py").write_text(
        "import gymnasium\nfrom tests.envs import Plain\ngymnasium.register('blocks/Fall', 'blocks.envs:Plain')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert local("blocks:blocks/Fall").open(0)[0].spaces.choices == [2]
    assert "blocks has the ids ['blocks/Fall']" in failure("blocks:Stack-v0").detail
    del gymnasium.registry["blocks/Fall"]


def test_a_syntax_error_shows_only_the_users_line(tmp_path):
    (tmp_path / "mine.py").write_text("x = 1\nclass Mine(:\n")
    fault = failure("mine.py:Mine")
    assert fault.where.endswith("mine.py:2") and "references.py" not in fault.report()


class BadMask(gymnasium.Wrapper):
    def action_masks(self):
        return [1, 1, 1]


class BadMaskProperty(gymnasium.Wrapper):
    @property
    def action_masks(self):
        return [0, 0]


class BadObservation(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation[:2]


class Innocent(gymnasium.Wrapper):
    def reset(self, **arguments):
        return self.env.reset(**arguments)


def no_number(reward):
    return None


@pytest.mark.parametrize(
    ("wrapper", "culprit"),
    [
        (BadMask, BadMask.action_masks),
        (BadMaskProperty, BadMaskProperty.action_masks.fget),
        (lambda env: Innocent(BadMask(env)), BadMask.action_masks),
        (BadObservation, BadObservation.observation),
        (lambda env: wrappers.TransformReward(env, no_number), no_number),
    ],
)
def test_a_wrappers_bad_data_shows_the_wrappers_line(wrapper, culprit):
    assert failure("CartPole-v1", wrappers=[wrapper]).where == f"{__file__}:{inspect.getsourcelines(culprit)[1]}"


@pytest.mark.parametrize("body", ["return [1, 2], {}", "raise KeyError('level')"])
def test_a_first_reset_that_fails_is_not_blamed_on_the_number_of_envs(cli, body):
    (cli.folder / "mine.py").write_text(
        "import gymnasium\n"
        "class Mine(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Discrete(2)\n"
        f"    def reset(self, seed=None): {body}\n"
    )
    run = cli.run("mine.py:Mine", *QUICK, "workers.max_restarts=0", code=1)
    assert "env.reset()" in run.stderr and "env.count" not in run.summary["error"]["advice"]


OLD = """
import gym, numpy as np
class Before(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (2,)), gym.spaces.Discrete(2)
    def __init__(self, length=3): self.length = length
    def look(self): return np.array([self.t, self.np_random.random()])
    def reset(self):
        self.t = 0
        return self.look()
    def step(self, action):
        self.t += 1
        return self.look(), 1, self.t == self.length, {}
class Between(Before):
    def reset(self, seed=None, return_info=False):
        gym.Env.reset(self, seed=seed)
        return super().reset()
class After(Between):
    def reset(self, seed=None, options=None): return super().reset(seed), {}
    def step(self, action):
        obs, reward, done, info = super().step(action)
        return obs, reward, done, False, info
gym.register("Before-v0", entry_point=Before, max_episode_steps=3, kwargs={"length": None})
"""


@pytest.fixture
def old_envs(tmp_path, monkeypatch):
    need("gym")
    need("shimmy")
    import gym

    (tmp_path / "old_envs.py").write_text(OLD)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    del sys.modules["old_envs"], gym.envs.registry["Before-v0"]


@pytest.mark.parametrize("name", ["Before", "Between", "After", "Before-v0"])
def test_an_old_gym_env_works_through_shimmy_and_is_seeded(old_envs, name):
    rollout, again = (collect(local(f"old_envs:{name}", wrappers=names), 2, 6) for names in ([], [Innocent]))
    assert rollout.episode_lengths[:, 0].tolist() == [0, 0, 3] * 2
    assert rollout.truncated.any() == (name == "Before-v0")
    np.testing.assert_equal(vars(rollout), vars(again))


def test_without_shimmy_an_old_gym_env_says_to_install_it(old_envs, monkeypatch):
    monkeypatch.setitem(sys.modules, "shimmy", None)
    assert "pip install shimmy" in failure("old_envs:Before").detail


class Drawn(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0, False, False, {}

    def render(self):
        return np.full((32, 48, 3), 100, np.uint8) if self.render_mode == "rgb_array" else None


class Framed(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Drawn())


def drawn_vector(num_envs):
    return gymnasium.vector.SyncVectorEnv([Drawn] * num_envs)


@pytest.mark.parametrize("source", [Drawn, Framed, drawn_vector, "ALE/Pong-v5"])
def test_a_video_needs_no_render_mode_argument(tmp_path, source):
    need("imageio_ffmpeg")
    import imageio.v2 as imageio

    if atari := isinstance(source, str):
        need("ale_py")
    envs = local(source, vector=atari or source is drawn_vector, render=True)
    recorder = Recorder(envs, envs.open(0)[0].env, tmp_path / "out.mp4")
    recorder.capture()
    recorder.finish()
    [frame] = imageio.mimread("out.mp4")
    assert frame.shape == ((210, 160, 3) if atari else (32, 48, 3)) and frame.mean() > 50
