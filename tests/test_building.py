"""What is built from a target is the env that the user meant, or the cause is named."""

import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import asyncrl
from asyncrl import ConfigError
from asyncrl.context import Context
from asyncrl.envs.local import LocalEnvs
from asyncrl.process.heartbeat import Heartbeat
from tests.envs import MaskedRecall, Plain
from tests.harness import QUICK


def local(source, **settings):
    context = Context.create(asyncrl.Config(env={"id": source, **settings}), 0)
    return LocalEnvs(Heartbeat(), context.recipe, context.seeds)


@pytest.fixture
def register():
    yield lambda entry_point, **options: gymnasium.register("Mine-v0", entry_point, **options)
    del gymnasium.registry["Mine-v0"]


class Adapter(Plain):
    def __init__(self, env):
        super().__init__()
        self.env = env


@pytest.mark.parametrize("wrap", [lambda env: env, wrappers.RecordEpisodeStatistics, Adapter])
def test_one_object_for_several_envs_is_refused(wrap):
    one = Plain()
    envs = local(lambda: wrap(one))
    envs.open(0)
    with pytest.raises(ConfigError, match="same env object twice"):
        envs.open(1)


def test_one_object_is_refused_in_a_vector_a_run_and_a_check(cli):
    one = Plain()
    with pytest.raises(ConfigError, match="same env object twice"):
        local(lambda num_envs: gymnasium.vector.SyncVectorEnv([lambda: one] * num_envs), vector=True).open_vector(
            range(2)
        )
    (cli.folder / "mine.py").write_text("import gymnasium\nONE = gymnasium.make('CartPole-v1')\ndef make(): return ONE")
    assert "same env object twice" in cli.run("mine.py:make", "workers.count=1", code=2).stderr
    assert "same env object twice" in cli("check", "mine.py:make", "--steps", 5, code=2).stderr
    cli("check", "mine.py:make", "--steps", 5, "env.count=1")


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_running_statistics_in_the_env_are_refused_with_the_fix(wrapper):
    in_vector = getattr(wrappers.vector, wrapper.__name__)
    for envs in (
        local(lambda: wrappers.TimeLimit(wrapper(Plain()), 5)),
        local("CartPole-v1", wrappers=[wrapper]),
        local("CartPole-v1", wrappers=[in_vector], vector=True),
    ):
        with pytest.raises(ConfigError, match=rf"{wrapper.__name__}.*Remove it"):
            envs.open(0)

    def frozen():
        env = wrapper(Plain())
        env.update_running_mean = False
        return env

    assert local(frozen).open(0)[0].spaces.choices == [2]


class Awaited(Plain):
    async def step(self, action):
        return super().step(action)


class Doubled(gymnasium.Wrapper):
    async def step(self, action):
        obs, reward, *rest = await self.env.step(action)
        return obs, 2 * reward, *rest


def test_a_registered_coroutine_env_keeps_its_own_wrapper_and_its_limit(register):
    register(lambda: Doubled(Awaited()), max_episode_steps=2)
    envs = local("Mine-v0")
    env, rows = envs.open(0)
    assert [envs.step(env, 0, rows) for _ in range(2)] == [(2, False, False), (2, False, True)]
    envs.loop.close()


@pytest.mark.parametrize("settings", [{}, {"wrappers": [wrappers.RecordEpisodeStatistics]}])
def test_a_time_limit_holds_when_the_spec_cannot_be_copied(register, settings):
    def make(shared):
        shared["lock"] = threading.Lock()
        return Plain(length=None)

    register(make, max_episode_steps=3, kwargs={"shared": {}})
    envs = local("Mine-v0", **settings)
    env, rows = envs.open(0)
    assert [envs.step(env, 0, rows)[2] for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.slow_after_first
def test_a_vectors_mask_method_is_obeyed(mode):
    def make(num_envs):  # a forbidden action raises
        return gymnasium.vector.SyncVectorEnv([lambda: MaskedRecall("method")] * num_envs, autoreset_mode=mode)

    settings = {"env": {"vector": True, "count": 4}, "workers": {"max_restarts": 0}, "algo": {"epochs": 1}}
    assert asyncrl.train(make, dir="run", total_steps=1024, **settings)["episodes"] > 300
    assert asyncrl.evaluate("run", make, sample=True)["lengths"] == [3] * 10


def test_a_vectors_own_time_limit_is_known():
    def sync(num_envs, limit):
        return gymnasium.vector.SyncVectorEnv(
            [lambda: wrappers.TimeLimit(Plain(), limit) if limit else Plain()] * num_envs
        )

    cases = [local("CartPole-v1", vector=True), *(local(sync, vector=True, kwargs={"limit": n}) for n in (5, None))]
    assert [envs.open(0)[0].built.has_limit for envs in cases] == [True, True, False]


DOOMED = """
import os, gymnasium
class Doomed(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, how=None): self.how = how
    def reset(self, seed=None):
        super().reset(seed=seed)
        self.t, self.bad = 0, self.np_random.random() < 0.4
        return 0, {}
    def step(self, action):
        self.t += 1
        if self.t == 4 and (self.how == "always" or self.bad and self.how == "bad"):
            raise RuntimeError("the solver diverged")
        if self.t == 4 and self.bad and self.how == "once" and not os.path.exists("crashed"):
            open("crashed", "w")
            os.abort()
        return 0, -1.0 if self.bad else 1.0, self.t == 5, False, {}
def make(env_index): return Doomed("always" if env_index == 2 else None)
"""


@pytest.mark.slow
def test_evaluation_swaps_no_episode_for_a_luckier_one(cli):
    (cli.folder / "doomed.py").write_text(DOOMED)
    run = cli.run("doomed.py:make", *QUICK, "total_steps=64", "seed=1", "eval={every_steps: 64, episodes: 2}")
    assert run.summary["state"] == "finished" and run.summary["evaluation"]["failed"] == 2
    assert "the solver diverged" in run.stderr
    truth, once, bad = (
        cli.json("eval", "run", "--episodes", 10, "env.id=doomed.py:Doomed", f"env.kwargs.how={how}")
        for how in ("never", "once", "bad")
    )
    assert set(truth["returns"]) == {-5, 5} and truth["failed"] == 0
    assert (once["returns"], once["failed"], once["faults"]) == (truth["returns"], 0, 1)
    assert bad["failed"] == np.sum(np.array(truth["returns"]) < 0) == 10 - len(bad["returns"])
    assert (
        "the solver diverged" in cli("eval", "run", "env.id=doomed.py:Doomed", "env.kwargs.how=always", code=1).stderr
    )
