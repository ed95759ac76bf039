"""`asyncrl reproduce`, on faults that follow from an env's seed and actions, and on one that does not."""

import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.envs.journal import Journal
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.reproduction.handle import _attempts
from asyncrl.reproduction.service import Reproducer
from asyncrl.rollout.writer import ALL
from asyncrl.seeds import Seeds
from asyncrl.storage import faults
from tests.harness import ROOT

SMALL = ("algo.rollout_steps=16", "algo.epochs=1", "env.count=4", "workers.count=1", "workers.inference=central")


@pytest.fixture(autouse=True)
def fated(tmp_path):
    shutil.copy(ROOT / "tests/fated.py", tmp_path)


def raises_again(stored, whole_life):
    reproducer = Reproducer(Heartbeat())
    reproducer.on_difference = lambda where: None
    reproducer.before_last_call = lambda: None
    reproducer.load(stored.recipe, Seeds(0))
    try:
        reproducer.repeat(stored.journal, stored.fault.phase, whole_life)
    except ArithmeticError as error:
        return str(error) in stored.fault.detail
    return False


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "words",
    [
        ["fated.py:Fated"],
        ["fated.py:Fated", "env.kwargs.memory=life"],
        ["fated.py:Fated", "env.kwargs.memory=globals", "env.count=1"],
        ["fated.py:Awaited"],
        ["fated.py:vector", "env.vector=true"],
    ],
    ids=["episode", "life", "globals", "coroutine", "vector"],
)
def test_a_hundred_faults_all_recur_with_the_same_history(cli, words):
    run = cli.run(words[0], *SMALL, *words[1:], "env.kwargs.one_in=60", "total_steps=9000")
    assert run.summary["restarts"] >= 100 and "To see it again: asyncrl reproduce" in run.stderr
    for number in range(1, 101):
        stored = faults.read(run.dir, number)
        assert any(raises_again(stored, whole) for whole in _attempts(pickle.loads(stored.journal), number)), number
    assert "ArithmeticError: history" in cli("reproduce", "run", code=1).stdout
    assert "is not among" in cli("reproduce", "run", 9999, code=2).stderr


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("how", "expected"),
    [("segfault", "SIGSEGV"), ("hang", "timed out after 1 s"), ("nan", "is NaN"), ("reset", "env.reset()")],
)
def test_every_kind_of_fault_recurs_and_the_debugger_stops_in_the_users_frame(cli, how, expected):
    words = (f"env.kwargs={{how: {how}, one_in: 300}}", "workers={step_timeout_s: 1, max_restarts: 0}")
    error = cli.run("fated.py:Fated", *SMALL, *words, code=1).summary["error"]
    again = cli("reproduce", "run", code=1).stdout
    assert expected in again and error["where"] in again and error["reproduce"].endswith("run 1")
    assert how == "reset" or f"step {error['step']} of its episode" in again
    shown = cli("reproduce", "run", "--pdb", input="p 'at', self.t\nq\n", code=1).stdout
    assert "fated.py" in shown and f"('at', {0 if how == 'reset' else error['step'] - 1})" in shown


@pytest.mark.slow
def test_faults_of_evaluation_and_check_are_kept_too(cli):
    cli.run("fated.py:Fated", *SMALL, "total_steps=64", "env.kwargs.one_in=null")
    assert "holds no fault" in cli("reproduce", "run", code=2).stderr
    assert cli.json("eval", "run", "--sample", "--episodes", 30, "env.kwargs.one_in=40")["failed"]
    assert "ArithmeticError" in cli("reproduce", "run", code=1).stdout
    report = cli("check", "fated.py:Fated", "env.kwargs.one_in=200", "--dir", "checked", code=1).stderr
    assert cli("reproduce", "checked", code=1).stdout.partition("history")[2].split()[0] in report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noisy", "where"), [(False, "of its episode, which succeeded"), (True, "in its observation after")]
)
def test_a_fault_from_the_outside_world_is_said_not_to_recur(cli, monkeypatch, noisy, where):
    monkeypatch.setenv("PASSWORD", "hunter2hunter2")
    (cli.folder / "storm").touch()
    words = (f"env.kwargs={{one_in: null, noisy: {str(noisy).lower()}}}", "env.kwargs.password=${env:PASSWORD}")
    run = cli.run("fated.py:Fated", *SMALL, *words, "workers.max_restarts=0", code=1)
    assert not any(b"hunter2" in path.read_bytes() for path in run.dir.glob("faults/*"))
    for options in ((), ("--pdb",)):
        again = cli("reproduce", "run", *options, input="q\n", code=1)
        assert "down for ${env:PASSWORD}" in again.stdout and "hunter2" not in again.stdout + again.stderr
    (cli.folder / "storm").rename(cli.folder / "hurricane")
    assert "It failed at another point" in cli("reproduce", "run").stdout
    (cli.folder / "hurricane").unlink()
    said = cli("reproduce", "run").stdout
    assert "did not recur" in said and where in said


@given(st.lists(st.sets(st.integers(0, 2), min_size=1), max_size=60), st.integers(0, 2**31))
def test_the_journal_gives_each_env_its_own_latest_actions(rounds, seed):
    memory, random = memoryview(bytearray((1 << 16) + 3 * (1 << 18) + 48 + 16 + 20 * 24)), np.random.default_rng(seed)
    journal, taken = Journal(memory), [[], [], []]
    journal.allot(range(5, 8), 1)
    for index in range(5, 8):
        journal.begin(range(index, index + 1), 0)
    for positions in map(sorted, rounds):
        if random.random() < 0.3:
            journal.align()
        actions = random.random((len(positions), 1), np.float32)
        journal.record(ALL if len(positions) == 3 else np.array(positions), actions, 0.0)
        for position, action in zip(positions, actions[:, 0], strict=True):
            taken[position].append(action)
    for position in range(3):
        recording = pickle.loads(Journal(memory).recording(5 + position))
        kept = recording.actions[~np.isnan(recording.checks)][:, 0].tolist()
        assert len(recording.checks) <= 20 and kept == taken[position][len(taken[position]) - len(kept) :]
        assert recording.first > 0 or len(kept) == len(taken[position])
