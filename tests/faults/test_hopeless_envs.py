"""Envs that can never start, or keep failing."""

import pytest

import asyncrl
from asyncrl.storage import checkpoints
from tests.faults.common import CENTRAL, FAULTY, source_line
from tests.faulty import order
from tests.harness import QUICK, env

OLD = "import gymnasium\nclass Old(gymnasium.Env):\n observation_space = action_space = gymnasium.spaces.Discrete(2)\n"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("source", "words", "expected"),
    [
        ("import no_such_simulator\n", [], "No module named 'no_such_simulator'"),
        ("def Old(size=1):\n pass\n", ["env.kwargs.sise=3"], "unexpected keyword argument 'sise'. Did you mean size?"),
        (OLD + " def reset(self):\n  return 0\n", [], "port it to Gymnasium"),
        (OLD + " def reset(self, **_):\n  return 0\n", [], "port it to Gymnasium"),
    ],
)
def test_an_env_that_cannot_start_fails_with_its_error_once(cli, source, words, expected):
    (cli.folder / "mine.py").write_text(source)
    run = cli.run("mine.py:Old", "workers.count=3", *words, code=1)
    assert run.stderr.count(expected) == 1 and run.stderr.count("Traceback") <= 1
    assert expected in run.summary["error"]["message"] and run.summary["state"] == "failed"
    assert "mine.py:" in run.summary["error"]["where"]


@pytest.mark.slow
def test_an_env_that_keeps_failing_ends_the_run_with_the_first_cause(cli):
    run = cli.start(*CENTRAL, "algo.max_policy_lag=0", "workers.outage_timeout_s=2")
    run.training()
    order(cli.folder, "step segfault always")
    first = run.event("fault")
    order(cli.folder, "build segfault always")
    error = run.end(1).summary["error"]
    assert error["message"] == first["message"] and "stayed down" in error["outcome"]
    assert error["report"] in run.stderr and error["report"] == run.events("failed")[0]["report"]
    assert run.summary["checkpoint"]["steps"] == run.summary["steps"] > 0
    assert "--resume" in error["advice"]


@pytest.mark.slow
def test_an_env_that_keeps_hanging_spends_the_budget(cli):
    run = cli.start(*CENTRAL, "workers.step_timeout_s=2", "workers.max_restarts=1")
    run.training()
    order(cli.folder, "step sleep always")
    error = run.end(1).summary["error"]
    assert "timed out after 2 s in env.step()" in error["message"] and "max_restarts is 1" in error["outcome"]
    assert "time.sleep(1000)" in source_line(error["where"]) and checkpoints.find(run.dir)


def test_run_failed_holds_the_same_report(tmp_path):
    order(tmp_path, "step raise")
    with pytest.raises(asyncrl.RunFailed) as caught:
        asyncrl.train(FAULTY[0], dir="run", workers={"max_restarts": 0})
    assert str(caught.value) == caught.value.status["error"]["report"]
    assert "raise RuntimeError" in source_line(caught.value.fault.where)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("misdeed", "expected"), [("raise", "RuntimeError"), ("segfault", "SIGSEGV"), ("native", "timed out")]
)
def test_a_fault_in_close_is_reported_and_spoils_nothing(cli, misdeed, expected):
    order(cli.folder, f"close {misdeed}")
    run = cli.run(*CENTRAL, "total_steps=64", "workers.step_timeout_s=3")
    (fault,) = run.events("fault")
    assert fault["phase"] == "close" and expected in fault["message"] and "faulty.py" in fault["where"]
    assert run.summary["state"] == "finished" and (cli.folder / "closed-order-1").exists()


@pytest.mark.slow
def test_never_more_envs_than_asked_for_and_too_few_licences_are_explained(cli):
    words = (env("Licensed"), *QUICK, "env.kwargs.licences=3")
    run = cli.start(*words, "env.count=3", "workers.count=3", "env.kwargs.alone=true", "workers.inference=central")
    for worker in run.training()["workers"]:
        run.kill(worker["pid"])
    run.until(lambda status: status["restarts"] == 3)
    assert {fault["kind"] for fault in run.training()["faults"]} == {"crash"}
    run.stop()

    error = cli.run(*words, "env.count=4", dir="greedy", code=1).summary["error"]
    assert "no licence is free" in error["message"] and "Only 3 of 4 envs started" in error["advice"]


@pytest.mark.slow
def test_an_env_may_run_its_own_loop_precede_torch_and_rely_on_atexit(cli):
    run = cli.run(env("Particular"), *QUICK, "total_steps=128", "workers.count=1", "workers.inference=local")
    assert run.summary["restarts"] == 0 and len((cli.folder / "diary-0").read_text()) >= 64


@pytest.mark.slow
def test_a_slow_env_is_left_alone(cli):
    order(cli.folder, "reset dawdle")
    run = cli.start(*FAULTY, "workers.step_timeout_s=5", "learner.timeout_s=3")
    run.training()
    order(cli.folder, "step dawdle")
    assert "has spent over 2.5 s in env.step()" in run.event("warning")["message"]
    assert run.training()["restarts"] == 0
    assert not run.stop().events("fault")


def test_a_password_stays_out_of_every_file(cli, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2hunter2")
    (cli.folder / "mine.py").write_text("def make(dsn):\n print(dsn)\n raise ValueError(dsn)\n")
    run = cli.run("mine.py:make", "env.kwargs.dsn=password=${env:DB_PASSWORD}", "workers.max_restarts=0", code=1)
    written = [run.stderr.encode(), *(path.read_bytes() for path in run.dir.rglob("*") if path.is_file())]
    assert "password=${env:DB_PASSWORD}" in run.stderr and not any(b"hunter2" in data for data in written)


@pytest.mark.slow
def test_every_env_restart_and_resume_has_its_own_random_stream(cli):
    words = (env("Drawing"), *QUICK, "seed=1", "workers.count=2", "workers.inference=central")
    run = cli.start(*words)
    run.kill(run.training()["workers"][0]["pid"])
    run.until(lambda status: status["restarts"])
    run.training()
    run.stop()
    cli.run("--resume", f"total_steps={run.summary['steps'] + 1}")
    cli.run(*words, "seed=2", "total_steps=1", dir="neighbour")
    draws = (cli.folder / "draws").read_text().split()
    assert len(set(draws)) == len(draws) == 3 * (2 + 1 + 2 + 2)
