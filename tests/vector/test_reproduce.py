"""With `dir`, a vector env keeps what `asyncrl reproduce` needs."""

import pickle
import shutil

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import asyncrl
from asyncrl.reproduction.handle import _attempts
from asyncrl.storage import faults
from tests.harness import ROOT
from tests.test_reproduce import raises_again


@pytest.fixture(autouse=True)
def fated(tmp_path):
    shutil.copy(ROOT / "tests/fated.py", tmp_path)


def in_words(env):
    """Spaces that no run takes."""
    env = gymnasium.wrappers.TransformObservation(env, str, gymnasium.spaces.Text(99))
    return gymnasium.wrappers.TransformAction(env, len, gymnasium.spaces.Text(3))


@pytest.mark.parametrize(
    ("mode", "kind", "settings"),
    [
        (AutoresetMode.NEXT_STEP, "Fated", {"kwargs": {"one_in": 60, "memory": "life"}}),
        (AutoresetMode.SAME_STEP, "Fated", {"kwargs": {"one_in": 60, "memory": "life"}}),
        (AutoresetMode.DISABLED, "Fated", {"kwargs": {"one_in": 60}, "wrappers": [in_words]}),
        (AutoresetMode.NEXT_STEP, "Awaited", {"kwargs": {"one_in": 60}}),
    ],
)
def test_every_fault_recurs_with_the_same_history(mode, kind, settings, tmp_path):
    chance, reports = np.random.default_rng(0), []
    with asyncrl.make_vec(f"fated.py:{kind}", 4, env=settings, autoreset_mode=mode, dir="kept", seed=0) as envs:
        envs.reset()
        envs.action_space.seed(0)
        while len(reports) < 40:
            *_, terminated, truncated, info = envs.step(envs.action_space.sample())
            reports += [report for report in info.get("fault", ()) if report and "ArithmeticError" in report]
            if chance.random() < 0.05:
                envs.set_attr("level", int(chance.integers(9)))
            if chance.random() < 0.02:
                envs.reset(seed=[None, 1, None, None])
            elif mode == AutoresetMode.DISABLED and (ended := terminated | truncated).any():
                envs.reset(options={"reset_mask": ended})
    for report in reports:
        number = int(report.partition("To see it again: asyncrl reproduce")[2].split()[1])
        stored = faults.read(tmp_path / "kept", number)
        assert stored.fault.detail in report
        assert any(raises_again(stored, whole) for whole in _attempts(pickle.loads(stored.journal), number)), number


def test_the_command_repeats_a_crash_and_says_when_a_fault_does_not_recur(cli, tmp_path):
    def step_until_fault(envs):
        while "fault" not in (info := envs.step([1])[4]):
            pass
        return info["fault"][0]

    with asyncrl.make_vec("fated.py:Fated", 1, env={"kwargs": {"one_in": 90, "how": "segfault"}}, dir="a") as envs:
        envs.reset(seed=0)
        step = next(line for line in step_until_fault(envs).splitlines() if "of its episode" in line)
    again = cli("reproduce", "a", code=1).stdout
    assert "SIGSEGV" in again and step in again
    (tmp_path / "storm").touch()
    with asyncrl.make_vec("fated.py:Fated", 1, env={"kwargs": {"one_in": 0, "noisy": True}}, dir="b") as envs:
        envs.reset(seed=0)
        step_until_fault(envs)
    (tmp_path / "storm").unlink()
    assert "first behaved otherwise in its observation" in cli("reproduce", "b").stdout
