"""What a run says about its own speed."""

from asyncrl import Config
from asyncrl.process.supervised import ChildStatus
from asyncrl.telemetry.bottleneck import TimeSplit
from asyncrl.telemetry.rates import Clock
from asyncrl.telemetry.stragglers import Stragglers


def test_rare_rollouts_make_no_worker_a_straggler_but_a_hang_does():
    stragglers = Stragglers()
    for tick in range(5000):
        steps = [(tick + 500) // 1000, min(tick, 1999) // 1000]
        stragglers.sample({f"worker {index}": (True, 64 * count) for index, count in enumerate(steps)})
        if 1500 < tick < 3900:
            assert stragglers.slowest() is None
    assert stragglers.slowest() == "worker 1"


def test_restarts_are_not_blamed_on_the_learner():
    split = TimeSplit()
    for tick in range(50):
        workers = [ChildStatus("worker 0", "restarting"), ChildStatus("worker 1", "waiting")]
        split.observe(workers, [{"steps": 0}] * 2, learning=tick % 3 > 0)
    verdict = split.verdict(Config(env="x"))
    assert verdict["limit"] == "envs" and "50% of their time being rebuilt" in verdict["advice"]


def test_the_speed_after_a_pause_is_no_false_zero():
    clock = Clock(0, 0)
    for now, steps in ((0, 0), (1, 100), (2, None), (50, None), (51, 200)):
        clock.mark(now, steps)
    assert (clock.recent_rate(51), clock.recent_rate(60)) == (100, 0)
