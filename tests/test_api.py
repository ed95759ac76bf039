"""The Python interface."""

import asyncio
import copy
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch

import asyncrl
from tests.envs import Mixed, Plain
from tests.harness import alive, env

SMALL = {"env": {"count": 2}, "algo": {"rollout_steps": 16, "epochs": 1}}


async def next_event(run, name):
    async for event in run.events():
        if event["event"] == name:
            return event
    raise AssertionError(f"no {name} event: {run.status()}")


async def test_a_run_is_steered_from_the_hosts_loop(descriptors):
    handlers, open_files = [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)], descriptors()
    threads, tasks = threading.active_count(), asyncio.all_tasks()
    async with asyncrl.start(lambda: Plain(reward=2.0, delay_s=0.001), dir="run", **SMALL) as run:
        assert run.status()["state"] == "starting" and run.url is None
        await next_event(run, "update")
        await run.pause()
        path = await run.checkpoint()  # behind any update that was under way
        paused = run.status()
        await asyncio.sleep(0.3)
        assert (run.status()["state"], run.status()["steps"]) == ("paused", paused["steps"])
        assert path.exists() and paused["checkpoint"]["steps"] == paused["steps"]
        await run.unpause()
        await next_event(run, "update")
    status = run.status()
    assert (status["state"], status["return_mean"]) == ("stopped", 20)
    assert status["checkpoint"]["steps"] == status["steps"] > paused["steps"]
    assert not any(alive(child["pid"]) for child in (*status["workers"], status["learner"]))
    assert [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert (descriptors(), threading.active_count(), asyncio.all_tasks()) == (open_files, threads, tasks)


@pytest.mark.slow
async def test_cancelling_checkpoints_and_reaps():
    updated = asyncio.Future()

    async def host():
        async with asyncrl.start(env("Plain"), dir="run", **SMALL) as run:
            await next_event(run, "update")
            updated.set_result(run)
            await run.wait()

    task = asyncio.create_task(host())
    run = await updated
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.01)
    status = run.status()
    assert task.cancelled() and status["state"] == "stopped" and status["checkpoint"]["steps"] == status["steps"] > 0


async def test_a_failure_that_nobody_looked_at_is_raised():
    with pytest.raises(asyncrl.RunFailed, match="ZeroDivisionError"):
        async with asyncrl.start(lambda: 1 / 0, workers={"max_restarts": 0}) as run:
            while run.state != "failed":
                await asyncio.sleep(0.05)


@pytest.mark.slow
async def test_train_works_inside_a_running_loop_on_an_id_registered_here():
    class Local(Plain):
        pass

    gymnasium.register("OnlyHere-v0", Local, max_episode_steps=4)
    try:
        config = asyncrl.Config(env={"id": "OnlyHere-v0", "count": 2}, algo=SMALL["algo"])
        assert asyncrl.train(config, total_steps=64)["return_mean"] == 4
    finally:
        del gymnasium.registry["OnlyHere-v0"]


def test_a_script_needs_no_main_guard(tmp_path):
    """Story S4. The supervisor's process never loads torch."""
    (tmp_path / "script.py").write_text(
        "import sys, asyncrl, gymnasium\n"
        "print('top')\n"
        "class Mine(gymnasium.Wrapper):\n"
        "    def step(self, action):\n"
        "        return self.env.step(action)[0], bonus, False, True, {}\n"
        "bonus = 3.0\n"
        "make = lambda: Mine(gymnasium.make('CartPole-v1'))\n"
        "algo = {'rollout_steps': 7, 'minibatch_size': 10}\n"
        "status = asyncrl.train(make, dir='run', total_steps=50, env={'count': 3}, workers={'count': 2}, algo=algo)\n"
        "print(status['return_mean'], asyncrl.evaluate('run', make)['return_mean'], 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout == "top\n3.0 3.0 False\n", done.stderr
    assert "waiting_for=" in done.stderr
    with pytest.raises(asyncrl.ConfigError, match="pass it again"):
        asyncrl.train(dir="run", resume=True)

    policy = asyncrl.load_policy("run")
    assert {policy.act([0, 0, 0, 0], sample=True) for _ in range(60)} == {0, 1}
    with pytest.raises(ValueError, match=r"shape \(2, 4\), expected \(4,\)"):
        policy.act(np.zeros((2, 4)))


def test_targets_that_cannot_work_are_refused(tmp_path):
    lock = threading.Lock()
    with pytest.raises(asyncrl.ConfigError, match="cannot be sent"):
        asyncrl.train(lambda: lock and Plain())
    with pytest.raises(asyncrl.ConfigError, match="lambda: MyEnv"):
        asyncrl.train(Plain())
    with pytest.raises(asyncrl.ConfigError, match="Did you mean total_steps"):
        asyncrl.train("CartPole-v1", total_step=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_only_workers_load_the_envs_code(tmp_path, monkeypatch):
    (tmp_path / "fussy.py").write_text(
        "import os, sys, gymnasium\n"
        f"assert os.getpid() == {os.getpid()} or 'torch' not in sys.modules\n"
        "def make():\n    return gymnasium.make('CartPole-v1')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    status = asyncrl.train(
        importlib.import_module("fussy").make, total_steps=32, workers={"inference": "central"}, **SMALL
    )
    assert status["restarts"] == 0


async def test_a_deadline_can_be_changed_while_the_run_starts():
    with pytest.raises(asyncrl.RunFailed, match=r"timed out after 0\.5 s in the env's constructor"):
        async with asyncrl.start(lambda: time.sleep(1000), workers={"max_restarts": 0}) as run:
            await run.set({"workers.start_timeout_s": 0.5})
            await run.wait()


@pytest.mark.slow
def test_a_policy_acts_alike_from_threads_in_a_copy_and_under_the_callers_torch_settings():
    asyncrl.train(env("Mixed"), dir="run", total_steps=32, **SMALL)
    policy, game = asyncrl.load_policy("run"), Mixed()
    game.observation_space.seed(0)
    seen = [game.observation_space.sample() for _ in range(400)]
    expected = [policy.act(obs) for obs in seen]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(policy.act, seen)), expected)
    twin = copy.deepcopy(policy)
    np.testing.assert_equal(list(map(twin.act, seen)), expected)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast("cpu"):
            policy = asyncrl.load_policy("run")
            np.testing.assert_equal(list(map(policy.act, seen)), expected)
            assert game.action_space.contains(policy.act(seen[0], sample=True))
    finally:
        torch.set_default_dtype(torch.float32)
