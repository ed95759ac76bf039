"""The learner's number of threads follows what is fastest."""

import pytest

from asyncrl.learner.threads import Threads


def share_of_the_best_speed(threads, free_cores, seconds):
    """Each thread beyond the free cores makes a step twenty times slower."""
    spent = steps = 0
    while spent < seconds:
        step_s = 0.01 / threads.count * (20 if threads.count > free_cores else 1)
        threads.note(step_s)
        spent, steps = spent + step_s, steps + 1
    return steps / spent * 0.01 / free_cores


@pytest.mark.parametrize(("most", "free_cores"), [(1, [1]), (2, [2, 1, 2]), (8, [8, 4, 1, 8]), (6, [3, 6])])
def test_the_count_follows_the_free_cores(most, free_cores):
    threads = Threads(most)
    for free in free_cores:
        assert share_of_the_best_speed(threads, free, 600) > 0.9


def test_it_gives_way_within_a_second():
    threads = Threads(2)
    share_of_the_best_speed(threads, 2, 100)
    share_of_the_best_speed(threads, 1, 1)
    assert share_of_the_best_speed(threads, 1, 10) > 0.8
