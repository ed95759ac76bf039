"""An Atari id is one task: the usual protocol for the learner, and whole games with true scores for the user."""

import json
import zipfile
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import asyncrl
from asyncrl import ConfigError
from asyncrl.envs.build import EnvMaker
from tests.driving import collect, local
from tests.harness import need


@pytest.fixture(autouse=True)
def atari():
    need("ale_py")
    need("cv2")


def game(name, **kwargs):
    env = local(f"ALE/{name}-v5", kwargs=kwargs).open(0)[0].env
    return env, env.reset(seed=0)[0]


def test_a_life_is_an_episode_to_the_learner_and_a_game_to_the_user():
    shaped = collect(local("ALE/SpaceInvaders-v5"), 1, 900)
    whole = collect(local("ALE/SpaceInvaders-v5", kwargs={"reward_clipping": False}), 1, 900)
    *lives, end = np.flatnonzero(shaped.terminated)[:3]
    assert not shaped.episode_lengths[lives].any() and shaped.episode_lengths[end] == end + 1
    assert shaped.episode_returns[end] == whole.rewards[: end + 1].sum() > 5 * shaped.rewards[: end + 1].sum() > 0
    np.testing.assert_equal(shaped.rewards, np.sign(whole.rewards))


def test_the_vector_form_is_the_same_task():
    settings = {"max_episode_steps": 60, "kwargs": {"num_threads": 1}}
    single, vector = (collect(local("ALE/Breakout-v5", vector=form, **settings), 2, 70) for form in (False, True))
    np.testing.assert_equal(vars(vector), vars(single))
    assert (single.episode_lengths[59] == 60).all()


def test_each_life_is_served_so_that_an_idle_agent_loses():
    env, _ = game("Breakout")
    steps = [env.step(0) for _ in range(200)]
    assert sum(info["life_lost"] for *_, info in steps) == 4 and steps[-1][2]


@pytest.mark.parametrize("frameskip", [1, 4, 5])
def test_the_frames_are_gymnasiums(frameskip):
    env, first = game("Asteroids", frameskip=frameskip, noop_max=0, use_fire_reset=False)
    raw = gymnasium.make("ALE/Asteroids-v5", frameskip=1)
    reference = FrameStackObservation(AtariPreprocessing(raw, noop_max=0, frame_skip=frameskip), 4)
    np.testing.assert_equal(first, reference.reset(seed=0)[0])
    for step in range(1, 30):
        obs, *_, info = env.step(step % 5)
        np.testing.assert_equal(obs, reference.step(step % 5)[0])
        assert info["episode_frame_number"] == step * frameskip


@pytest.mark.parametrize(
    ("name", "kwargs", "shape"),
    [
        ("ALE/Backgammon-v5", {}, (4, 84, 84)),
        ("ALE/VideoCheckers-v5", {}, (4, 84, 84)),
        ("ALE/Pong-v5", {"continuous": True, "max_episode_steps": 3}, (4, 84, 84)),
        ("Pong-v4", {"grayscale": False, "stack_num": 2, "img_width": 64}, (2, 84, 64, 3)),
        ("ALE/Pong-v5", {"obs_type": "ram"}, (128,)),
    ],
)
def test_every_variant_steps(name, kwargs, shape):
    rollout = collect(local(name, kwargs=kwargs, vector=True), 1, 4)
    assert rollout.obs[0].shape[2:] == shape and rollout.obs[0].any()
    assert rollout.truncated.sum() == ("max_episode_steps" in kwargs)


def test_a_wrong_option_is_named():
    with pytest.raises(ConfigError, match=r"env\.kwargs\.frameskip is 0"):
        game("Pong", frameskip=0)


@pytest.mark.parametrize("vector", [False, True])
def test_a_run_of_the_first_edition_keeps_its_task(vector):
    envs = local("ALE/Breakout-v5", vector=vector)
    envs.maker = EnvMaker(replace(envs.maker.recipe, vector=vector).as_stored({"spaces": {}}))
    env, rows = envs.open(0)
    env.use_shaping()
    assert env.spaces.description["edition"] == 1 and envs.maker.recipe.vector == vector
    assert not any(envs.step(env, 0, rows)[1] for _ in range(60))
    if vector:  # ALE's own vector env draws nothing, so a video is made of what the agent sees
        np.testing.assert_equal(env.env.render(), rows[0][0, -1])
    else:
        assert isinstance(env.env.env, AtariPreprocessing) and env.info["lives"] == 5


@pytest.mark.slow
def test_evaluation_plays_whole_games_and_a_resume_keeps_the_edition(tmp_path):
    def edition(change=lambda spaces: None):
        path = max((tmp_path / "run/checkpoints").glob("step-*"))
        with zipfile.ZipFile(path) as archive:
            meta, state = json.loads(archive.read("meta.json")), archive.read("state.pt")
        change(meta["spaces"])
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("meta.json", json.dumps(meta))
            archive.writestr("state.pt", state)
        return meta["spaces"].get("edition")

    algo = {"rollout_steps": 8, "epochs": 1, "lr": 0}
    asyncrl.train("ALE/Breakout-v5", dir="run", total_steps=8, seed=1, env={"count": 1, "vector": True}, algo=algo)
    assert asyncrl.evaluate("run", episodes=1)["lengths"][0] > 90  # a life lasts about 22 steps
    assert edition() == 2
    edition(lambda spaces: spaces.pop("edition"))
    asyncrl.train(dir="run", resume=True, total_steps=16)
    assert edition() == 1
