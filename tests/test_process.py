"""The process layer's decisions and formats."""

import io
import itertools
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl.errors import Fault
from asyncrl.process.child import _Stream
from asyncrl.process.framing import Unframer, frame
from asyncrl.process.timing import GiveUp, ModelRestarts, StillTimer
from asyncrl.rollout.weights import WeightBoard


@given(st.lists(st.binary(max_size=40)), st.lists(st.integers(0, 400)), st.integers(0, 400))
def test_whole_messages_arrive_however_the_stream_is_cut(messages, cuts, death):
    stream, unframer = b"".join(map(frame, messages))[:death], Unframer()
    edges = [0, *sorted(cuts), len(stream) + 400]
    received = [message for a, b in itertools.pairwise(edges) for message in unframer.feed(stream[a:b])]
    ends = np.cumsum([len(frame(message)) for message in messages])
    assert received == [message for message, end in zip(messages, ends, strict=True) if end <= death]


@given(st.integers(0, 5), st.integers(1, 50), st.lists(st.tuples(st.integers(0, 30), st.booleans())))
def test_the_budget_gives_up_exactly_when_a_rule_is_broken(most, window_s, history):
    budget, now, times, row = ModelRestarts(most, window_s, 5, "workers"), 0, [], []
    for number, (gap_s, worked) in enumerate(history):
        now += gap_s
        if worked:
            budget.worked()
            row = []
        times.append(now)
        row.append(number)
        recent = [i for i, time in enumerate(times) if now - time <= window_s]
        verdict = budget.record(now, Fault("crash", str(number)))
        assert isinstance(verdict, GiveUp) == (len(row) == 3 or len(recent) > most)
        if isinstance(verdict, GiveUp):
            assert verdict.first_cause.action == str(row[0] if len(row) == 3 else recent[0])
            break
        assert verdict.after_s > 0


def test_a_deadline_runs_only_with_work_in_hand_and_the_supervisor_awake():
    timer = StillTimer()
    samples = [(0, "a"), (0.25, "a"), (3600, "a"), (3600.25, "b"), (3600.5, None), (3601, None), (3601.25, "b")]
    assert [timer.sample(*sample) for sample in samples] == [0, 0.25, 0.75, 0, 0, 0, 0]


@given(st.integers(2, 4), st.lists(st.integers(0, 5), max_size=4))
def test_a_reader_never_keeps_a_mixture_of_versions(depth, overtakes):
    board, copied = WeightBoard({"a": ((1,), "int64"), "b": ((1,), "int64")}, depth, np.zeros), {}

    def publish():
        board.publish(dict.fromkeys("ab", board.latest + 1))

    def copy(weights):
        copied["a"] = weights["a"].item()
        for _ in range(overtakes.pop() if overtakes else 0):  # the learner runs in mid-copy
            publish()
        copied["b"] = weights["b"].item()

    publish()
    version = board.read(copy)
    assert copied == {"a": version, "b": version}


def test_a_childs_pipe_is_closed_only_once():
    """A second close would hit whatever file another thread had opened with that number meanwhile."""
    received, still_open = bytearray(), []

    class Pipe(io.FileIO):
        def close(self):
            if not self.closed:
                still_open.append(os.path.exists(f"/dev/fd/{self.fileno()}"))  # noqa: PTH110
            super().close()

    async def read():
        near, far = os.pipe()
        stream = _Stream(received.extend)
        transport = await stream.read_from(Pipe(near))
        os.write(far, b"last words")
        os.close(far)
        await stream.closed
        transport.close()

    pytest.importorskip("uvloop").run(read())
    assert received == b"last words" and still_open == [True]
