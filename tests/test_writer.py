"""The rollout writer and the judgement of faults, under any order of events."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.collection.placement import Placement, regroup
from asyncrl.envs.health import EnvHealth, WorkerLife, pause_before_retry
from asyncrl.errors import Fault, Phase
from asyncrl.rollout.data import Shapes, allocate, gather
from asyncrl.rollout.writer import OpenColumns, RolloutWriter
from tests.counting import FIELDS, Audit, Counting

SHAPES = Shapes([((len(FIELDS),), "float32")], 1, 0, 0, {})


class Died(BaseException):
    pass


class Mortal(np.ndarray):
    """Shared memory whose writer is killed at its `writes_left`-th write."""

    writes_left = -1

    def __setitem__(self, key, value):
        Mortal.writes_left -= 1
        if Mortal.writes_left == 0:
            raise Died
        super().__setitem__(key, value)


class Always:
    def act(self, obs, state, envs):
        return np.ones((len(envs), 1), "float32"), np.zeros((len(envs), 0), "float32"), state, 1


@given(st.integers(1, 9), st.lists(st.integers(1, 150), min_size=1, max_size=12))
def test_whenever_the_process_dies_its_successor_carries_on_from_whole_rows(length, deaths):
    shared = OpenColumns(SHAPES, length, 1, lambda *spec: np.zeros(*spec).view(Mortal))
    full, audit, taken = allocate(SHAPES, length, 1), Audit(), 0
    for writes in deaths:
        Mortal.writes_left, game, obs = writes, Counting(0), [np.zeros((1, len(FIELDS)), "float32")]
        with pytest.raises(Died):
            writer, total = RolloutWriter(shared, full, range(1), obs), 0.0
            obs[0][0] = game.reset()[0]
            writer.start_stream(0)
            while True:
                if writer.rows()[0] == length:
                    writer.take_slot([0])
                    try:
                        writer.hand_in(np.array([0]))
                    finally:
                        if shared.handed_in[0] > audit.steps:
                            audit(gather(full, [0]))
                action = int(writer.act(slice(0, 1), Always())[0, 0]) - 1
                obs[0][0], reward, terminated, truncated, _ = game.step(action)
                taken, total = taken + 1, total + reward
                if terminated or truncated:
                    writer.end_episode(0, terminated, total, int(obs[0][0, 3]), [])
                writer.commit(slice(0, 1), [reward])
                if terminated or truncated:
                    obs[0][0], total = game.reset()[0], 0.0
                    writer.start_episode(0)
    assert shared.steps[0] >= taken - len(deaths), "a death loses at most the step in hand"


def fault(env, step=None, detail="down"):
    return Fault("exception", "raised", detail, env=env, phase=Phase.STEP if step else Phase.BUILD, step=step)


def record(health, now, failure):
    return health.record(now, failure, range(failure.env, failure.env + 1))


@given(st.integers(0, 2**31), st.sampled_from([20, 500]))
def test_faults_at_random_steps_are_never_a_bug_even_if_no_episode_ends(seed, one_in):
    random, health = np.random.default_rng(seed), EnvHealth(4)
    health.steps += 1
    record(health, 0, fault(0, 3 * one_in))
    for now in range(300):
        env, step = int(random.integers(4)), int(random.geometric(1 / one_in))
        health.steps[env] += step - 1
        assert record(health, now, fault(env, step)) is None


def test_an_env_that_worked_is_down_and_one_that_never_did_is_a_bug():
    health = EnvHealth(2)
    health.steps[0] = 5
    assert record(health, 0, fault(0, 6, "first")) is None and health.outage(100) is None
    assert not any(record(health, now, fault(0)) for now in range(1, 1000))
    outage = health.outage(1000)
    assert (outage.envs_down, outage.since_s, outage.cause.detail) == (1, 1000, "first")
    health.steps[0] += 1
    assert health.outage(1001) is None and health.failures_in_a_row(range(1)) == 0
    verdicts = [record(health, 2 * now, fault(1, detail=str(now))) for now in range(3)]
    assert verdicts[:2] == [None, None] and verdicts[2].first_cause.detail == "0"


def test_after_a_crash_the_first_exception_is_the_cause_of_an_outage():
    health = EnvHealth(1)
    health.steps[0] = 5
    record(health, 0, replace(fault(0, 6, "crash"), kind="crash"))
    for now in (1, 2):
        record(health, now, fault(0, detail=str(now)))
    assert (health.outage(3).since_s, health.outage(3).cause.detail) == (3, "1")


@pytest.mark.parametrize(("episodes", "further", "is_bug"), [(0, False, True), (1, False, False), (0, True, False)])
def test_the_same_step_three_times_is_a_bug_unless_an_episode_got_past_it(episodes, further, is_bug):
    health = EnvHealth(2)
    health.episodes[1], health.steps[1] = episodes, 8
    if further:
        record(health, 0, fault(1, 9))
    verdicts = []
    for now in range(3):
        health.steps[0] += 6
        verdicts.append(bool(record(health, now, fault(0, 7))))
    assert verdicts == [False, False, is_bug]


@given(st.integers(0, 10**6), st.floats(0, 1e6))
def test_pauses_start_at_nothing_and_stay_within_their_limit(failures, longest_s):
    pause_s = pause_before_retry(failures, longest_s)
    assert pause_s <= min(longest_s, 30) and (pause_s == 0 if failures < 3 else True)
    assert failures < 20 or pause_s >= min(longest_s, 30) / 2


@pytest.mark.parametrize(
    ("life", "crashes", "free", "expected"),
    [
        (WorkerLife(512, 5000, 0, 1), 2, True, (1, False)),
        (WorkerLife(512, 5000, 0, 1), 3, True, (4, True)),
        (WorkerLife(32, 5000, 0, 1), 3, True, (2, True)),  # no more than 32 workers for each core
        (WorkerLife(16, 5000, 250, 1), 3, True, (1, True)),
        (WorkerLife(512, 10**9, 0, 10**4), 3, True, (1, False)),
        (WorkerLife(512, 5000, 0, 1), 3, False, (1, False)),
    ],
)
def test_workers_are_regrouped_only_where_crashes_are_frequent_and_costly(life, crashes, free, expected):
    placement = Placement(2, False, "", may_split=free, may_centralise=free)
    assert regroup(placement, life, crashes, 1024, 2, central=False) == expected
