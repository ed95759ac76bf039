"""The `auto` choices."""

import pytest

from asyncrl import Config
from asyncrl.rollout.messages import StepTiming
from asyncrl.run.placement import place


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
