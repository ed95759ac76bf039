"""Slot ownership, under any order of events."""

from hypothesis import given
from hypothesis import strategies as st

from asyncrl.collection.ledger import Ledger
from asyncrl.collection.placement import share_envs

moves = st.lists(
    st.tuples(st.sampled_from(["work", "work", "work", "die", "learn", "learn"]), st.integers(0, 99)), max_size=300
)


class Model:
    """Plays workers and a learner against a ledger, and keeps its own account of every column."""

    def __init__(self, envs, workers, lag, lockstep):
        self.widths = [len(share) for share in share_envs(envs, min(workers, envs))]
        self.ledger, self.envs, self.lag, self.lockstep = (
            Ledger(self.widths, lag, lockstep=lockstep),
            envs,
            lag,
            lockstep,
        )
        self.held, self.full, self.batch, self.version = {}, {}, None, 1
        self.filled, self.learned = [0] * len(self.widths), []
        self.ledger.published(1)

    def work(self, worker):
        if worker in self.held:
            self.give_back(worker, len(self.held[worker].columns))
        elif slot := self.ledger.grant(worker, self.widths[worker]):
            in_use = {*self.full, *(column for other in self.held.values() for column in other.columns)}
            assert max(slot.columns) < self.ledger.columns and not in_use & set(slot.columns)
            assert len(in_use) < (self.lag + 1) * self.envs
            self.held[worker] = slot

    def die(self, worker):
        """With half of its slot filled."""
        self.give_back(worker, len(self.held[worker].columns) // 2 if worker in self.held else 0)

    def give_back(self, worker, filled):
        columns, version = self.held.pop(worker, ([], None))
        self.ledger.give_back(worker, filled)
        for column in columns[:filled]:
            turn, i = divmod(self.filled[worker], self.widths[worker])
            self.full[column] = worker, i, turn, version
            self.filled[worker] += 1

    def learn(self, _):
        if self.batch is None:
            self.batch = self.ledger.take()
            return
        assert len(self.batch) == self.envs
        self.learned.append([self.full.pop(column) for column in self.batch])
        self.version += 1
        self.ledger.published(self.version)
        self.ledger.release(self.batch)
        self.batch = None

    def play(self, moves):
        for move, worker in moves:
            getattr(self, move)(worker % len(self.widths))


@given(st.integers(1, 12), st.integers(1, 5), st.integers(0, 3), st.booleans(), moves)
def test_each_column_has_one_owner_and_is_learned_once_in_order(envs, workers, lag, lockstep, moves):
    model = Model(envs, workers, lag, lockstep)
    model.play(moves)
    before = len(model.learned)
    model.play([(move, worker) for _ in range(6) for move in ("work", "learn") for worker in range(len(model.widths))])
    assert len(model.learned) > before, "deadlock"
    streams = {}
    for worker, i, turn, _ in (entry for batch in model.learned for entry in batch):
        assert streams.get((worker, i), 0) == turn
        streams[worker, i] = turn + 1


@given(st.integers(1, 12), st.integers(1, 5), st.integers(0, 3), moves)
def test_lockstep_batches_do_not_depend_on_timing(envs, workers, lag, moves):
    model = Model(envs, workers, lag, True)
    model.play(moves)
    for turn, batch in enumerate(model.learned):
        version = 1 + max(0, turn - lag)
        assert batch == [(w, i, turn, version) for w, width in enumerate(model.widths) for i in range(width)]


@given(st.integers(2, 12), st.integers(2, 5), st.integers(1, 3), st.integers(0, 99))
def test_one_worker_keeps_the_run_going_while_all_others_hang(envs, workers, lag, survivor):
    model = Model(envs, workers, lag, False)
    model.play([("work", worker) for worker in range(len(model.widths))])
    model.play([("work", survivor), ("learn", 0)] * 30 * envs)
    assert len(model.learned) >= 10
