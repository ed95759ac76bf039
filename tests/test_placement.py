"""The `auto` choices."""

import os
import subprocess
import sys
import time

import gymnasium
import pytest

from asyncrl import Config
from asyncrl.collection.placement import place
from asyncrl.collection.worker.service import Worker
from asyncrl.context import Context
from asyncrl.envs.messages import StepTiming
from asyncrl.process.heartbeat import Heartbeat


@pytest.mark.parametrize(
    ("envs", "timing", "cores", "more", "expected"),
    [
        (64, StepTiming(5e-6, 5e-6), 2, {}, (2, False)),
        (16, StepTiming(5e-6, 5e-6), 64, {}, (1, False)),
        (16, StepTiming(3e-5, 3e-5), 2, {}, (2, False)),
        (16, StepTiming(0.01, 0.01), 8, {}, (8, False)),
        (32, StepTiming(0.005, 1e-4), 2, {}, (32, True)),
        (1000, StepTiming(0.005, 1e-4), 2, {}, (64, True)),
        (8, StepTiming(2e-4, 2e-4), 16, {"gpu": True}, (8, True)),
        (1024, None, 16, {"coroutine": True}, (4, False)),
    ],
)
def test_workers_and_inference_follow_the_env_and_the_machine(envs, timing, cores, more, expected):
    placement = place(Config(env={"id": "x", "count": envs}), timing, cores, **{"coroutine": False, **more})
    assert (placement.workers, placement.central) == expected


def test_a_deterministic_run_is_placed_alike_on_every_machine():
    config = Config(env={"id": "x", "count": 16}, deterministic=True)
    assert place(config, None, 1, coroutine=False) == place(config, None, 64, coroutine=False, gpu=True)


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
@pytest.mark.parametrize(("spend", "waits"), [(compute, False), (time.sleep, True)])
def test_on_a_crowded_core_computing_is_not_taken_for_waiting(spend, waits):
    def make():
        return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda reward: spend(0.01) or reward)

    context, worker = Context.create(Config(env={"id": make, "count": 16}), 0), Worker(Heartbeat())
    worker.load(context.recipe, context.seeds)
    worker.open_first(0)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    crowd = [subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) for _ in range(3)]
    try:
        timing = worker.time_first()
    finally:
        os.sched_setaffinity(0, cores)
        for process in crowd:
            process.kill()
            process.wait()
    assert place(context.config, timing, 2, coroutine=False).workers == (16 if waits else 2)
