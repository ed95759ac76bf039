"""The examples learn through each kind of fault. As after every test, no process may be left."""

import subprocess
import sys

import pytest

from tests.harness import ROOT, need

FAULTS = ("the simulator hung up", "reward is NaN", "exited with code 1", "SIGSEGV", "timed out after 1 s")


def run_example(name, *words):
    done = subprocess.run([sys.executable, ROOT / "examples" / name, *words], capture_output=True, text=True)
    assert done.returncode == 0 and all(fault in done.stderr for fault in FAULTS), done.stderr
    return done.stdout


def test_a_plain_loop():
    assert "the best actions are [1, 1, 1, 1, 1]" in run_example("own_loop.py")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["PPO", "MaskablePPO"])
def test_stable_baselines(algorithm):
    need("sb3_contrib")
    assert float(run_example("with_sb3.py", algorithm).split()[-1].rstrip(".")) > 0.87
