"""Without faults, nothing tells our vector envs from Gymnasium's and Stable-Baselines3's own."""

import contextlib
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import asyncrl
from tests.harness import need
from tests.vector.envs import SPACES, AwaitedEverything, Everything


def same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), f"{ours}\n is not\n{theirs}"


def play_both(ours, theirs, seed, moves=100):
    """Make the same random calls on both."""
    chance, count = random.Random(seed), theirs.num_envs
    theirs.action_space.seed(seed)
    same(ours.reset(), theirs.reset())
    ended = np.zeros(count, bool)
    for _ in range(moves):
        move = chance.random()
        if (ended.any() and theirs.metadata["autoreset_mode"] == AutoresetMode.DISABLED) or move < 0.05:
            mask = ended | (np.arange(count) == chance.randrange(count))
            seeds = chance.choice([None, 7, [chance.choice([None, index]) for index in range(count)]])
            same(*(envs.reset(seed=seeds, options={"reset_mask": mask, "hard": 1}) for envs in (ours, theirs)))
            ended[:] = False
        elif move < 0.08:
            arguments = {
                "seed": chance.choice([None, chance.randrange(99)]),
                "options": chance.choice([None, {"a": 1}]),
            }
            same(ours.reset(**arguments), theirs.reset(**arguments))
            ended[:] = False
        elif move < 0.12:
            levels = chance.choice([3, list(range(count))])
            same(ours.set_attr("level", levels), theirs.set_attr("level", levels))
        elif move < 0.16:
            same(ours.call("raise_level", 2, times=3), theirs.call("raise_level", 2, times=3))
            same(ours.get_attr("calls"), theirs.get_attr("calls"))
            same(ours.render(), theirs.render())
        else:
            actions = theirs.action_space.sample()
            same(ours.step(actions), expected := theirs.step(actions))
            ended = expected[2] | expected[3]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("space", "kind"), [("nested", Everything), ("box", Everything), ("text", AwaitedEverything)])
def test_any_calls_give_what_the_sync_vector_env_gives(space, kind, mode):
    theirs = SyncVectorEnv([partial(Everything, space, index) for index in range(5)], autoreset_mode=mode)
    with asyncrl.make_vec(kind, 5, env={"kwargs": {"space": space}}, autoreset_mode=mode) as ours:
        assert isinstance(ours, gymnasium.vector.VectorEnv)
        assert ours.single_observation_space == SPACES[space]
        for name in ("observation_space", "action_space", "metadata", "render_mode", "num_envs"):
            assert getattr(ours, name) == getattr(theirs, name)
        play_both(ours, theirs, seed=len(f"{space}{mode}"))
        assert ours.np_random_seed == theirs.np_random_seed


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_registered_env_under_gymnasiums_wrappers(mode):
    def wrapped(envs):
        envs = wrappers.RecordEpisodeStatistics(envs)
        return wrappers.DictInfoToList(wrappers.ClipReward(envs, 0, 0.5))

    limit = {"max_episode_steps": 15}
    theirs = wrapped(gymnasium.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": mode}, **limit))
    with asyncrl.make_vec("CartPole-v1", 4, env=limit, autoreset_mode=mode.value) as ours:
        ours = wrapped(ours)
        same(ours.reset(seed=1), theirs.reset(seed=1))
        theirs.action_space.seed(0)
        for _ in range(300):
            actions = theirs.action_space.sample()
            results = ours.step(actions), theirs.step(actions)
            for info in (*results[0][4], *results[1][4]):
                info.get("episode", {}).pop("t", None)
                info.get("final_info", {}).get("episode", {}).pop("t", None)
            same(*results)


def test_a_list_of_functions_may_build_envs_that_normalise():
    def make(gravity):
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1", g=gravity))

    makers = [partial(make, gravity) for gravity in (5.0, 10.0)]
    theirs = SyncVectorEnv(makers)
    with asyncrl.make_vec(makers) as ours:
        same(ours.reset(seed=0), theirs.reset(seed=0))
        same(ours.step([[0.5], [1.0]]), theirs.step([[0.5], [1.0]]))


@pytest.mark.parametrize("wrapper", [None, partial(gymnasium.wrappers.ClipReward, min_reward=0, max_reward=0.5)])
def test_stable_baselines_gets_what_its_own_envs_give(wrapper, tmp_path):
    need("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.monitor import Monitor, load_results
    from stable_baselines3.common.vec_env import VecEnv

    arguments = {"seed": 3, "env_kwargs": {"space": "discrete", "env_index": 0}, "wrapper_class": wrapper}
    theirs = make_vec_env(Everything, 3, monitor_dir=tmp_path / "theirs", **arguments)
    with asyncrl.sb3.make_vec_env(Everything, 3, monitor_dir=tmp_path / "ours", **arguments) as ours:
        assert isinstance(ours, VecEnv)
        for envs in (ours, theirs):
            envs.set_options([{"a": 1}, {}, {"b": 2}])
        same(ours.reset(), theirs.reset())
        for step in range(100):
            actions = np.array([theirs.action_space.sample() for _ in range(3)])
            results = ours.step(actions), theirs.step(actions)
            for our, their in zip(results[0][3], results[1][3], strict=True):
                ignored = {"t": 0}
                their["TimeLimit.truncated"] = bool(their["TimeLimit.truncated"])
                assert our.pop("episode", {}) | ignored == pytest.approx(their.pop("episode", {}) | ignored, abs=1e-3)
            same(*results)
            same(ours.reset_infos, theirs.reset_infos)
            if step % 30 == 0:
                same(*(envs.env_method("raise_level", 1, indices=[2, 0]) for envs in (ours, theirs)))
        same(ours.get_attr("level", 2), theirs.get_attr("level", 2))
        same(ours.render(), theirs.render())
        ours.set_attr("level", 9, [1])
        assert ours.get_attr("level") == [4, 9, 4]
        assert ours.has_attr("raise_level") and not ours.has_attr("action_masks")
        for kind in (Monitor, gymnasium.wrappers.ClipReward, gymnasium.wrappers.TimeLimit):
            assert ours.env_is_wrapped(kind) == theirs.env_is_wrapped(kind)
    theirs.close()
    assert sorted(load_results(tmp_path / "ours").l) == sorted(load_results(tmp_path / "theirs").l)


def test_a_registered_time_limit_can_be_changed_and_starts_again_with_any_reset():
    def truncations(envs):
        with contextlib.closing(envs):
            envs.reset(seed=0)
            envs.set_attr("_max_episode_steps", 3)
            envs.step([[0.0]])
            envs.call("reset")
            return [envs.step([[0.0]])[3][0] for _ in range(3)]

    theirs = truncations(gymnasium.make_vec("Pendulum-v1", 1, "sync"))
    assert truncations(asyncrl.make_vec("Pendulum-v1", 1)) == theirs == [False, False, True]


def test_stable_baselines_arguments_all_work_also_on_an_env_that_counts_its_own_episodes(tmp_path):
    need("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.monitor import load_results
    from stable_baselines3.common.vec_env import DummyVecEnv

    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("FrozenLake-v1"))

    def episodes(make_vec_env, folder):
        keywords = {"info_keywords": ("prob",)}
        envs = make_vec_env(make, 1, 0, 5, folder, gymnasium.Wrapper, None, DummyVecEnv, None, keywords)
        with contextlib.closing(envs):
            envs.reset()
            for _ in range(60):
                envs.step(np.array([envs.action_space.sample()]))
        return load_results(folder)[["r", "l", "prob"]].to_numpy().tolist()

    assert episodes(asyncrl.sb3.make_vec_env, tmp_path / "ours") == episodes(make_vec_env, tmp_path / "theirs") != []
    with pytest.raises(asyncrl.ConfigError, match="reset_keywords"):
        asyncrl.sb3.make_vec_env(make, monitor_kwargs={"reset_keywords": ("a",)})
