"""The replay, against a plain list of everything that was put into it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.replay.buffer import Replay
from asyncrl.replay.sum_tree import SumTree
from asyncrl.rollout.data import Shapes, allocate, gather

seeds = st.integers(0, 2**31)


class Streams:
    """Envs that end episodes both ways and get restarted. An observation is its serial number and a frame stack."""

    def __init__(self, seed, steps, axis=0, frame=(16, 16), chance=0.1):
        self.random, self.steps, self.axis, self.frame, self.chance = (
            np.random.default_rng(seed),
            steps,
            axis,
            frame,
            chance,
        )
        self.stacks, self.history, self.incarnations = [], {}, [0, 0, 0]
        self.current = [self.observe(None) for _ in range(3)]

    def observe(self, before):
        frame = self.random.integers(0, 256, self.frame, np.uint8)
        self.stacks.append([frame] * 4 if before is None else [*self.stacks[before][1:], frame])
        return len(self.stacks) - 1

    def leaves(self, serial):
        return serial, np.stack(self.stacks[serial], self.axis)

    def batch(self):
        specs = [((), "int64"), (self.leaves(0)[1].shape, "uint8")]
        batch = allocate(Shapes(specs, 1, 0, 0, {}), self.steps, 2)
        for b, env in enumerate(self.random.integers(3, size=2)):
            if self.random.random() < self.chance:
                self.incarnations[env] += 1
                self.current[env] = self.observe(None)
            batch.envs[b], batch.incarnations[b], now = env, self.incarnations[env], self.current[env]
            batch.obs[0][0, b], batch.obs[1][0, b] = self.leaves(now)
            for t in range(self.steps):
                after, reward = self.observe(now), np.float32(self.random.normal())
                ending = self.random.choice(3, p=[1 - 2 * self.chance, self.chance, self.chance])
                self.history[now] = reward, None if ending == 1 else after
                batch.rewards[t, b], batch.actions[t, b] = reward, now
                batch.terminated[t, b], batch.truncated[t, b] = ending == 1, ending == 2
                batch.final_obs[0][t, b], batch.final_obs[1][t, b] = self.leaves(after)
                now = self.current[env] = self.observe(None) if ending else after
                batch.obs[0][t + 1, b], batch.obs[1][t + 1, b] = self.leaves(now)
        return gather(batch, [0, 1])

    def n_step(self, serial, n, gamma):
        """The sum of gamma^k r_k for as many of n steps as there are; then what to bootstrap from, and its discount."""
        total = 0.0
        for k in range(n):
            if serial not in self.history:
                return total, gamma**k, serial
            reward, serial = self.history[serial]
            total += gamma**k * reward
            if serial is None:
                return total, 0.0, None
        return total, gamma**n, serial


@given(seeds, st.integers(1, 6), st.integers(1, 5), st.sampled_from([0, -1]), st.sampled_from([100, 10_000]))
def test_samples_are_true_n_step_transitions(seed, steps, n, axis, capacity):
    streams, replay = Streams(seed, steps, axis), Replay(capacity, 0.9, n)
    for _ in range(20):
        replay.prioritize(replay.add(streams.batch()), 1.0)
    drawn = replay.read(replay.sample(200, streams.random)[0])
    for i, serial in enumerate(drawn.obs[0].tolist()):
        assert drawn.actions[i, 0] == serial and (drawn.obs[1][i] == streams.leaves(serial)[1]).all()
        # In a small ring, a stream that was away for long starts a new chain, and its last windows are shorter.
        options = [streams.n_step(serial, k, 0.9) for k in range(1 if capacity == 100 else n, n + 1)]
        total, _, last = next(option for option in options if option[1] == pytest.approx(drawn.discounts[i]))
        assert drawn.returns[i] == pytest.approx(total, abs=1e-5)
        if last is not None:
            assert drawn.next_obs[0][i] == last and (drawn.next_obs[1][i] == streams.leaves(last)[1]).all()


def observation_bytes(replay):
    return sum(getattr(part, "nbytes", 0) for store in replay._stores for part in vars(store).values())


def test_a_million_atari_steps_fit_in_8_gb_and_each_frame_is_kept_once():
    streams, replay = Streams(0, 50, frame=(84, 84), chance=0.002), Replay(1_000_000, 0.99, 3, 8e9)
    for _ in range(10):
        replay.add(streams.batch())
    assert replay.capacity == 1_000_000 and observation_bytes(replay) < 8e9
    assert replay.steps <= replay._stores[1]._count <= len(streams.stacks)


def test_pictures_that_are_no_stack_get_as_many_entries_as_fit():
    batch, replay = Streams(0, 5).batch(), Replay(1_000_000, 0.99, 3, 1e6)
    batch.obs[1][:] = np.random.default_rng(0).integers(256, size=batch.obs[1].shape)
    replay.add(batch)
    assert replay.capacity == 10**6 // (8 + 4 * 16 * 16) and observation_bytes(replay) <= 1e6


@given(seeds, st.integers(1, 700))
def test_the_sum_tree_finds_what_a_cumulative_sum_does(seed, size):
    random, tree, priorities = np.random.default_rng(seed), SumTree(size), np.zeros(size)
    for _ in range(3):
        places = random.permutation(size)[: random.integers(1, size + 1)]
        priorities[places] = random.integers(0, 4, len(places))
        priorities[places[0]] = 1
        tree.set(places, priorities[places])
        fractions = np.append(random.random(100), [0, np.nextafter(1, 0)])
        expected = np.searchsorted(priorities.cumsum(), fractions * priorities.sum(), side="right")
        assert tree.find(fractions).tolist() == expected.tolist()


def test_steps_are_drawn_in_proportion_to_their_priorities():
    streams, replay = Streams(1, 4), Replay(100, 0.9, 1)
    places = replay.add(streams.batch())
    replay.prioritize(places, priorities := np.arange(8.0))
    drawn, reported = replay.sample(100_000, streams.random)
    assert [(drawn == place).mean() for place in places] == pytest.approx(priorities / priorities.sum(), abs=0.005)
    assert (reported[drawn == places[5]] == 5).all()
