"""Runs that outlive frequent faults and outages, and lose next to none of the steps that were taken."""

import pytest

from tests.harness import QUICK, env, read_lines
from tests.unlucky import KINDS

AUDITED = (f"algo.name={env('Audited', 'algorithms')}", "algo.epochs=1")
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.slow_after_first
@each_kind
@pytest.mark.parametrize(
    ("how", "one_in", "inference"), [("raise", 100, "local"), ("segfault", 1000, "central")], ids=["raise", "segfault"]
)
def test_the_steps_before_a_fault_are_learned_from_and_never_joined_across_it(cli, kind, how, one_in, inference):
    words = (
        f"env.kwargs={{one_in: {one_in}, how: {how}, tally: tally}}",
        f"workers={{count: 2, inference: {inference}}}",
    )
    run = cli.run(*KINDS[kind], *AUDITED, *words, "env.count=6", "algo.rollout_steps=16", "total_steps=14400")
    summary, last = run.summary, run.metrics[-1]
    assert last["audited"] == summary["steps"] >= 0.97 * (cli.folder / "tally").stat().st_size
    assert last["unseen"] == 0 and summary["restarts"] == sum(fault["count"] for fault in summary["faults"]) > 3
    assert 0 < last["cuts"] <= summary["episodes_cut"] and summary["outage"] is None
    assert summary["length_mean"] >= 2, "an episode that was cut counts as none"
    if how == "raise":
        assert (summary["episodes_cut"] == summary["restarts"]) == (kind != "vector")
        assert len(run.events("fault")) < 70, "repeats are thinned"
        assert len({event["pid"] for event in run.events("fault")}) <= 3, "an exception costs no process"


@pytest.mark.slow_after_first
@each_kind
def test_an_outage_is_waited_for_and_explained_until_its_deadline(cli, kind):
    words = (
        "env.kwargs={down: down, delay_s: 0.001}",
        "workers={inference: central, restart_backoff_s: 0.5, count: 2}",
    )
    run = cli.start(*KINDS[kind], *AUDITED, *words, "env.count=4", "algo.rollout_steps=16", "stall_timeout_s=5")
    run.training()
    (cli.folder / "down").touch()
    status = run.until(lambda status: (status["outage"] or {}).get("since_s", 0) > 6)
    assert status["outage"]["envs_down"] == 4 and "the database is starting up" in status["outage"]["cause"]
    assert status["checkpoint"]["steps"] == status["steps"] and "the database is starting up" in status["waiting_for"]
    assert "4 of 4 envs are down since" in run.stderr and "outage" in cli("status", "run").stdout
    (cli.folder / "down").unlink()
    run.event("recovered")
    assert run.training()["outage"] is None and run.metrics[-1]["unseen"] == 0
    assert len(read_lines(run.dir / "events.jsonl")) < 50

    run.request("/config", "PATCH", b'{"workers.outage_timeout_s": 1}')
    (cli.folder / "down").touch()
    summary = run.end(1).summary
    assert "env.step(): ConnectionRefusedError" in summary["error"]["message"]
    assert "outage_timeout_s" in summary["error"]["advice"] and summary["checkpoint"]["steps"] == summary["steps"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "coroutine"])
def test_the_envs_that_work_keep_training_and_keep_their_process(cli, kind):
    words = (
        "env.kwargs={down: down, down_envs: [0, 2]}",
        "workers={count: 1, inference: local, outage_timeout_s: 1, restart_backoff_s: 1}",
    )
    run = cli.start(*KINDS[kind], *AUDITED, *words, "env.count=3", "algo.rollout_steps=16", "total_steps=1e9")
    pid = run.training()["workers"][0]["pid"]
    (cli.folder / "down").touch()
    run.until(lambda status: (status["outage"] or {}).get("since_s", 0) > 3)
    assert run.training()["outage"]["envs_down"] == 2
    (cli.folder / "down").unlink()
    status = run.until(lambda status: status["outage"] is None)
    assert (status["workers"][0]["pid"], status["episodes_cut"]) == (pid, 2)
    assert run.stop().metrics[-1]["unseen"] == 0


@pytest.mark.slow
def test_an_env_that_keeps_crashing_gets_a_worker_to_itself(cli):
    words = ("env.kwargs={down: down, down_envs: [1], how: segfault-when-down}", "env.count=3", "algo.rollout_steps=16")
    run = cli.start(*KINDS["plain"], *AUDITED, *words, "total_steps=1e9")
    assert len(run.training()["workers"]) == 1
    (cli.folder / "down").touch()
    before = run.until(lambda status: (status["outage"] or {}).get("envs_down") == 1)
    after = run.until(lambda status: status["updates"] > before["updates"] + 2)
    assert [worker["envs"] for worker in after["workers"]] == [1, 1, 1] and after["outage"]["envs_down"] == 1
    (cli.folder / "down").unlink()
    run.until(lambda status: status["outage"] is None)


@pytest.mark.slow
def test_slow_failed_rebuilds_leave_time_for_the_envs_that_work(cli):
    words = ("env.kwargs={down: down, down_envs: [0, 1], refusal_s: 0.5}", "workers={count: 1, restart_backoff_s: 0.1}")
    run = cli.start(*KINDS["plain"], *AUDITED, *words, "env.count=3", "algo.rollout_steps=16", "total_steps=1e9")
    run.training()
    (cli.folder / "down").touch()
    before = run.until(lambda status: status["restarts"] >= 6)
    after = run.until(lambda status: status["restarts"] >= before["restarts"] + 2)
    assert after["steps"] - before["steps"] > 100, "and not one step for each try"


LAUNCHING = """
import os, time, gymnasium
def make(env_index):
    if env_index == 1:
        with open("tries", "a") as file:
            file.write(".")
        if os.path.getsize("tries") <= 4:
            time.sleep(1.1)
            raise ConnectionError("the simulator did not come up")
    return gymnasium.make("CartPole-v1")
"""


@pytest.mark.slow
def test_slow_bad_luck_at_launch_is_no_bug_if_another_env_started(cli):
    (cli.folder / "launching.py").write_text(LAUNCHING)
    assert cli.run("launching.py:make", *QUICK, "total_steps=32").summary["restarts"] == 4


@pytest.mark.slow
def test_where_crashes_recur_workers_get_smaller_and_start_sooner(cli):
    words = ("env.kwargs={one_in: 1500, how: segfault}", "env.count=64", "total_steps=20000")
    run = cli.run(*KINDS["plain"], *AUDITED, *words)
    workers = run.summary["workers"]
    assert len(workers) > run.event("started")["workers.count"] and sum(worker["envs"] for worker in workers) == 64
    assert run.summary["inference"] and run.events("regrouped")
    assert run.metrics[-1]["unseen"] <= 8, "only the episode that start-up timed"


@pytest.mark.slow
def test_a_vector_that_could_never_finish_a_step_is_split(cli):
    run = cli.run(*KINDS["vector"], *AUDITED, "env.kwargs.one_in=100", "env.count=512", "total_steps=30000")
    assert run.summary["episodes"] > 3000


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_lockstep_batches_also_outlive_faults(cli, kind):
    words = ("env.kwargs.one_in=50", "deterministic=true", "env.count=3", "workers.count=1", "algo.rollout_steps=8")
    assert cli.run(*KINDS[kind], *AUDITED, *words, "total_steps=1200").metrics[-1]["cuts"] > 0


WALL = """
import gymnasium, itertools
ENDS = itertools.cycle(range(2, 30))  # drawn at random, one could come three times running, which is another verdict
class Wall(gymnasium.Wrapper):
    def __init__(self, at):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.at = at
    def reset(self, **kwargs):
        self.steps, self.end = 0, self.at or next(ENDS)
        return self.env.reset(**kwargs)
    def step(self, action):
        self.steps += 1
        if self.steps == self.end:
            raise IndexError("past the end of the data")
        return self.env.step(action)
"""


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("at", "why"), [(1, "never taken a step"), (7, "at step 7 of"), (60, "at step 60 of")])
def test_an_env_that_raises_in_every_episode_is_a_bug(cli, at, why):
    (cli.folder / "wall.py").write_text(WALL)
    run = cli.run("wall.py:Wall", *QUICK, f"env.kwargs.at={at}", code=1)
    error = run.summary["error"]
    assert "past the end of the data" in error["message"] and error["where"].endswith("wall.py:14")
    assert why in error["outcome"] and error["step"] == at and run.summary["steps"] < 400


@pytest.mark.slow
def test_one_mistake_that_cuts_every_episode_at_varying_steps_is_a_bug(cli):
    (cli.folder / "wall.py").write_text(WALL)
    error = cli.run("wall.py:Wall", *QUICK, "env.kwargs.at=null", "total_steps=1e6", code=1).summary["error"]
    assert "past the end of the data" in error["message"] and "none has finished" in error["outcome"]


@pytest.mark.slow
def test_faults_that_cut_most_episodes_are_said_to(cli):
    run = cli.run(*KINDS["plain"], *QUICK, "env.kwargs={game: Pendulum-v1, one_in: 40}", "total_steps=3200")
    assert run.stderr.count("loses most of its episodes") == 1
