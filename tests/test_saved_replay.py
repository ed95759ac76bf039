"""The replay on the disk: first in this process against all that was put into it, then in real runs."""

import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl.errors import Fault
from asyncrl.learner import replays
from asyncrl.learner.replays import ReplayKeeper
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.storage import checkpoints
from asyncrl.storage.replay_log import ReplayLog, files_in
from tests.harness import QUICK, env, lacking
from tests.test_algorithms import build
from tests.test_replay import Streams, seeds

DQN = ("algo={name: dqn, learning_starts: 320, minibatch_size: 16, replay_ratio: 0.0625}", "model.hidden=[8]")
PLAIN = (env("Plain"), *QUICK, *DQN)


class Life:
    """One learner's time with a run directory. An observation of its envs tells which step of `streams` it is."""

    def __init__(self, streams, folder="run", step=0, *, other_env=False, saves=True, **algo):
        (folder := Path(folder)).mkdir(exist_ok=True)
        stack = spaces.Box(0, 255, streams.leaves(0)[1].shape, np.uint8)
        observation = spaces.Tuple((spaces.Box(0, 2**30, (), np.uint32), stack))  # a learner widens that to int64
        algo = {"name": "dqn", "rollout_steps": streams.steps, "replay_size": 10_000, "gamma": 0.9, **algo}
        algorithm = build(algo, observation, spaces.Discrete(2), 2, checkpoint={"replay": saves}, model={"hidden": [4]})
        algorithm.first_priorities = lambda places: 0.25
        self.streams, self.step, self.replay = streams, step, algorithm.replay
        self.keeper = ReplayKeeper({"": algorithm}, folder, step)
        news = self.keeper.restore(Heartbeat(), other_env=other_env)
        self.warnings = [item.report() for item in news if isinstance(item, Fault)]
        self.keeper.start(lambda: folder, 0)

    def train(self, batches):
        """Returns the serial numbers of the steps."""
        serials = []
        for _ in range(batches):
            self.replay.prioritize(self.replay.add(batch := self.streams.batch()), 1.0)
            self.step += batch.rewards.size
            self.keeper.note(self.step)
            serials += batch.obs[0][:-1].T.ravel().tolist()
        return serials

    def checkpoint(self):
        self.keeper.flush()
        assert self.keeper.checkpointed(self.step, 60)
        return self.step

    def die(self):
        if writer := self.keeper._writer:
            writer.join()

    def held(self):
        """By serial number, the discount of each step that can be drawn. Each is checked to be a true transition."""
        if not self.replay.steps:
            return {}
        drawn, streams = self.replay.read(np.flatnonzero(self.replay._tree._levels[0])), self.streams
        for i, serial in enumerate(drawn.obs[0].tolist()):
            assert drawn.actions[i, 0] == serial and (drawn.obs[1][i] == streams.leaves(serial)[1]).all()
            options = [streams.n_step(serial, k, 0.9) for k in range(1, self.replay._n_steps + 1)]
            total, _, last = next(option for option in options if option[1] == pytest.approx(drawn.discounts[i]))
            assert drawn.returns[i] == pytest.approx(total, abs=1e-5)
            if last is not None:
                assert drawn.next_obs[0][i] == last and (drawn.next_obs[1][i] == streams.leaves(last)[1]).all()
        assert len(set(drawn.obs[0].tolist())) == len(drawn.discounts)
        return dict(zip(drawn.obs[0].tolist(), drawn.discounts.tolist(), strict=True))


def new_envs(streams):
    """As after a resume: other episodes, under the same incarnations."""
    streams.current = [streams.observe(None) for _ in streams.current]
    return streams


def disk_bytes(folder="run"):
    return sum(path.stat().st_size for path in Path(folder, "replay").rglob("*.replay"))


@settings(max_examples=12)
@given(seeds, st.integers(1, 6), st.integers(1, 4), st.sampled_from([0, -1]), st.sampled_from([(16, 16), (2, 2)]))
def test_a_restored_replay_is_the_one_at_the_checkpoint(seed, steps, n_steps, axis, frame):
    streams, step, expected = Streams(seed, steps, axis, frame, chance=0.05), 0, {}
    for _ in range(3):
        life = Life(new_envs(streams), step=step, n_steps=n_steps)
        assert life.held() == expected and not life.warnings
        for batches in (1, 6, 2):
            life.train(batches)
            step = life.checkpoint()
        expected, history = life.held(), dict(streams.history)
        life.train(5)
        life.checkpoint()  # one that turns out to be damaged
        streams.history = history


def test_restored_steps_start_at_the_mean_priority_of_new_ones():
    life = Life(streams := Streams(0, 4))
    life.train(10)
    replay = Life(streams, step=life.checkpoint()).replay
    assert set(replay.sample(1000, streams.random)[1]) == {0.25}


@pytest.mark.parametrize("size", [100, 700, 50_000])
def test_other_settings_get_the_newest_steps_that_fit(size):
    life = Life(streams := Streams(0, 5, frame=(2, 2), chance=0.03), n_steps=1)
    serials = life.train(150)
    step = life.checkpoint()
    streams.steps = 3
    after = Life(new_envs(streams), step=step, replay_size=size, n_steps=4)
    held = after.held()
    assert not after.warnings and set(serials[-size // 4 :]) <= held.keys() <= set(serials[-2 * size :])
    assert len(held) >= 0.8 * min(size, len(serials)) and min(filter(None, held.values())) == pytest.approx(0.9**4)
    newer = after.train(3)
    assert set(newer) <= Life(streams, step=after.checkpoint(), replay_size=size).held().keys()


def test_each_frame_is_written_once():
    life = Life(Streams(0, 4, frame=(64, 64), chance=0.002))
    life.train(100)
    life.checkpoint()
    assert 1 < disk_bytes() / (64 * 64 * life.step) < 1.15


@pytest.mark.parametrize("limit", [{"replay_size": 1000}, {"replay_memory_mb": 0.5}], ids=str)
def test_the_disk_holds_the_replay_of_the_checkpoint_and_at_most_one_more(limit):
    def within(replays):
        log = ReplayLog(lambda: Path("run/replay"), life.step)
        steps = sum(record.span.steps for record in log.newest(10**9)[1])
        return steps <= replays * 1.1 * life.replay.capacity and disk_bytes() <= replays * megabytes * 1e6

    life, megabytes = Life(streams := Streams(0, 8, chance=0.02), **limit), limit.get("replay_memory_mb", 8000)
    serials = life.train(250)
    step = life.checkpoint()
    assert within(1)
    life.train(250)
    life.die()
    assert within(2) and not within(1)
    after = Life(streams, step=step, **limit)
    assert not after.warnings and set(serials[-500:]) <= after.held().keys() <= set(serials)


def test_damage_anywhere_costs_only_the_steps_in_that_file_and_is_reported():
    life = Life(streams := Streams(0, 4, frame=(2, 2)), "whole", replay_size=1000)
    serials = []
    for _ in range(20):
        serials += life.train(1)
        step = life.checkpoint()
    names = [path.name for path in files_in(Path("whole/replay"))]
    assert len(names) == 5
    for trial in range(24):
        shutil.copytree("whole", folder := f"copy-{trial}")
        path = Path(folder, "replay", names[number := trial % 5])
        content = bytearray(path.read_bytes())
        at = streams.random.integers(45 if trial < 8 else len(content))
        content[at] ^= 1
        path.write_bytes(content[:at] if trial % 2 else content)  # a kill in mid-write leaves the first
        if trial >= 21:
            path.unlink()
        after = Life(new_envs(streams), folder, step, replay_size=1000)
        lost = set(serials) - after.held().keys()
        assert lost and lost <= set(serials[32 * number : 32 * (number + 1)])
        assert f"{len(lost)} steps of the run are damaged or missing" in after.warnings[0]
        kept = {*after.held(), *after.train(2)}
        assert Life(streams, folder, after.checkpoint(), replay_size=1000).held().keys() == kept


def test_the_files_of_another_run_are_not_used():
    life = Life(Streams(0, 4))
    life.train(2)
    after = Life(Streams(0, 4, frame=(2, 2)), step=life.checkpoint())
    assert not after.held() and "16 steps of the run are damaged" in after.warnings[0]


@pytest.mark.parametrize("why", [{"other_env": True}, {"saves": False}], ids=str)
def test_a_replay_that_is_not_used_is_set_aside_and_can_be_put_back(why):
    life = Life(streams := Streams(0, 4))
    old = life.train(5)
    life = Life(new_envs(streams), step=life.checkpoint(), **why)
    assert not life.held() and "move them back into" in life.warnings[0]
    new = life.train(5) * why.get("saves", True)
    step = life.checkpoint()
    assert Life(streams, step=step).held().keys() == set(new)
    for path in Path("run/replay/set-aside").iterdir():
        path.rename(Path("run/replay", path.name))
    assert Life(streams, step=step).held().keys() == {*old, *new}


def test_steps_that_were_set_aside_make_way_for_new_ones():
    life = Life(streams := Streams(0, 4), replay_size=100)
    life.train(15)
    life = Life(streams, step=life.checkpoint(), other_env=True, replay_size=100)
    life.train(15)
    life.checkpoint()
    assert not list(Path("run/replay/set-aside").iterdir())


def test_a_disk_that_hangs_holds_up_nothing_and_costs_bounded_memory(monkeypatch):
    append, disk_is_back = ReplayLog.append, threading.Event()
    monkeypatch.setattr(ReplayLog, "append", lambda *args: disk_is_back.wait() and append(*args))
    monkeypatch.setattr(replays, "_BACKLOG_BYTES", 100_000)
    life = Life(streams := Streams(0, 4), replay_size=500)
    serials = life.train(50)
    life.keeper.flush()
    assert not life.keeper.checkpointed(life.step, 0.01)
    assert sum(record.size for record in life.keeper._backlog) <= 100_000
    assert "the disk does not keep up" in life.keeper.take_warnings()[0].message
    disk_is_back.set()
    after = Life(streams, step=life.checkpoint(), replay_size=500)
    assert set(serials[-32:]) <= after.held().keys() < set(serials) and "missing" in after.warnings[0]


def test_steps_that_could_not_be_written_are_tried_again():
    life = Life(streams := Streams(0, 4))
    Path("run/replay").touch()
    serials = life.train(3)
    life.checkpoint()
    assert "could not save its replay: File exists" in life.keeper.take_warnings()[0].message
    Path("run/replay").unlink()
    serials += life.train(3)
    after = Life(streams, step=life.checkpoint())
    assert after.held() == life.held() and after.held().keys() == set(serials) and not after.warnings


@pytest.mark.slow
def test_a_learner_crash_and_a_stop_keep_the_replay(cli):
    run = cli.start(*PLAIN, "checkpoint.every_s=1000")
    status = run.training()
    cli("checkpoint", "run")
    run.training()
    run.kill(status["learner"]["pid"])
    assert run.event("replay_restored")["replay_steps"] == run.event("restored")["steps"] > 0
    run.training()
    steps = run.stop().summary["steps"]
    assert all(row["replay_steps"] == row["steps"] for row in run.metrics) and not run.events("warning")
    saved = ReplayLog(lambda: run.dir / "replay", steps).newest(steps)[1]
    assert sum(record.span.steps for record in saved) == steps


@pytest.mark.slow
def test_resumes_with_other_settings_with_another_env_and_with_no_replay(cli):
    def first_update(*words):
        before = checkpoints.find(cli.folder / "run")[0].steps
        run = cli.run("--resume", f"total_steps={before + 384}", *words)
        row = next(row for row in run.metrics if row["steps"] > before)
        return row["steps"] - before, row["replay_steps"], run.stderr

    cli.run(*PLAIN, "env.kwargs.size=200", "total_steps=1280")
    assert checkpoints.find(cli.folder / "run")[0].path.stat().st_size < disk_bytes() / 2
    waited, held, stderr = first_update("env.count=3", "algo.n_steps=5", "algo.replay_size=5000")
    assert (waited, held) == (48, 1328) and "The replay was restored with 1,280 steps." in stderr
    waited, held, stderr = first_update("env.kwargs.reward=-1")
    assert (waited, held) == (336, 336) and "does not use its replay: the env has changed" in stderr
    shutil.rmtree(cli.folder / "run/replay")
    waited, held, stderr = first_update()
    assert (waited, held) == (336, 336) and "did not find its replay" in stderr


@pytest.mark.slow
def test_a_kill_of_the_whole_run_costs_no_more_than_the_last_records(cli):
    words = (*PLAIN, "checkpoint.every_s=0.1", "algo.replay_size=100000", "--resume")
    for _ in range(3):
        run = cli.start(*words)
        run.training()
        run.event("checkpoint", after=len(run.events("checkpoint")) + 1)
        announced = run.events("checkpoint")[-2]["steps"]
        run.process.kill()
        run.process.wait()
    steps = checkpoints.find(run.dir)[0].steps
    run = cli.run(*words, f"total_steps={steps + 32}")
    restored = run.events("replay_restored")[-1]["replay_steps"]
    assert announced / 2 < restored <= steps and (restored == steps or "damaged or missing" in run.stderr)


@pytest.mark.slow
def test_each_policy_has_its_own(cli):
    words = (
        env("Together", "agent_envs"),
        *QUICK,
        *DQN,
        "agents={policies: {a/b: red_0, rest: red_1}, fixed: {blue: random}}",
    )
    before = cli.run(*words, "total_steps=2000").metrics[-1]
    restored = cli.run("--resume", "total_steps=2200").events("replay_restored")
    assert {event["policy"]: event["replay_steps"] for event in restored} == {
        name: before[f"{name}/replay_steps"] for name in ("a/b", "rest")
    }


def run_on_a_small_disk(cli, *words):
    if subprocess.run(["sh", "-c", "unshare -Urm mount -t tmpfs none ."], capture_output=True).returncode:
        lacking("user namespaces")
    (cli.folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=6m none disk && "$@" && rm -f disk/junk && cp -r disk/run run'
    return cli.run(*words, dir="disk/run", prefix=("unshare", "-Urm", "sh", "-c", script, "-")).stderr


@pytest.mark.slow
def test_a_replay_too_large_for_the_disk_keeps_its_newest_steps_and_leaves_room_for_checkpoints(cli):
    words = ("env.kwargs.size=300", "algo.replay_size=10000", "total_steps=8000", "checkpoint.every_s=0.2")
    stderr = run_on_a_small_disk(cli, *PLAIN, *words, "algo.replay_ratio=0.01")
    assert "deleted the oldest steps of its saved replay" in stderr and not cli.json("status", "run")["faults"]
    (restored,) = cli.run("--resume", "total_steps=8032").events("replay_restored")
    assert 300 < restored["replay_steps"] < 5000


@pytest.mark.slow
def test_a_disk_that_something_else_fills_costs_only_the_replay(cli):
    words = (env("Hoarder", "keeping"), *QUICK, *DQN, "total_steps=640", "checkpoint={every_s: 0.2, keep: 1}")
    assert "could not save its replay: No space left" in run_on_a_small_disk(cli, *words)
    assert checkpoints.find(cli.folder / "run")[0].steps == 640
