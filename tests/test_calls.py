"""Calls into the envs of a live run."""

import asyncio
import os
import signal
import threading
import time
from pathlib import Path

import gymnasium
import pytest

import asyncrl
from asyncrl.errors import NotRunning
from tests.envs import Plain
from tests.harness import env, read_lines


class Levelled(Plain):
    """An episode pays the level that it began with, and notes that in the file `levels`."""

    def __init__(self, env_index):
        super().__init__(length=3, delay_s=0.001)
        self.index, self.level, self.noise, self.fail_next = env_index, 0, 0.0, False

    def reset(self, **kwargs):
        self.reward = self.level
        with open("levels", "a") as file:  # noqa: PTH123
            file.write(f"{self.level}\n")
        return super().reset(**kwargs)

    def step(self, action):
        if self.fail_next:
            raise RuntimeError("as ordered")
        return super().step(action)

    def set_level(self, level, *, plus=0):
        self.level = level + plus
        return self.index

    def spoil(self):
        self.fail_next = True

    def refuse(self):
        raise ValueError(f"not env {self.index}")

    def dawdle(self):
        time.sleep(1000)

    def set_level_but_in(self, index, level):
        if index == self.index:
            raise ValueError("no such level")
        self.level = level

    def set_level_slowly(self, level):
        Path("called").touch()
        time.sleep(0.1)
        self.level = level
        return threading.Lock()


class Awaited(Levelled):
    stepping = False

    async def step(self, action):
        self.stepping = True
        await asyncio.sleep(0.003)
        self.stepping = False
        return super().step(action)

    async def set_level(self, level, *, plus=0):
        await asyncio.sleep(0.01)
        assert not self.stepping
        return super().set_level(level, plus=plus)

    async def dawdle(self):
        await asyncio.sleep(1000)


def wrapped(env_index):
    return gymnasium.wrappers.RecordEpisodeStatistics(Levelled(env_index))


def vector(num_envs, env_index):
    return gymnasium.vector.SyncVectorEnv([lambda i=i: wrapped(env_index + i) for i in range(num_envs)])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["wrapped", "Awaited", "vector"])
async def test_what_was_set_holds_in_every_later_episode(tmp_path, kind):
    settings = {
        "env": {"count": 3, "vector": kind == "vector"},
        "workers": {"count": 2, "inference": "central", "step_timeout_s": 2},
        "algo": {"rollout_steps": 8, "epochs": 1},
    }
    levels = tmp_path / "levels"
    async with asyncrl.start(env(kind, "test_calls"), dir="run", **settings) as run:
        assert await run.call("set_level", 1) == [0, 1, 2]  # it waits for start-up
        await run.set_attr("noise", 0.5)
        await run.pause()
        await run.call("set_level", 1, plus=1)
        levels.write_text("")
        os.kill(run.status()["workers"][0]["pid"], signal.SIGKILL)  # between the call and the next episode
        assert await run.get_attr("noise") == [0.5] * 3
        await run.unpause()
        await run.call("spoil", remember=False)
        await until(lambda: run.status()["restarts"] >= 3 and run.status()["return_mean"] == 6)
        assert set(levels.read_text().split()) == {"2"}

        for call, expected in (
            ("refuse", "ValueError: not env"),
            ("set_lvel", "has no 'set_lvel'"),
            ("dawdle", "timed out"),
        ):
            with pytest.raises(asyncrl.CallFailed, match=expected):
                await run.call(call)
        with pytest.raises(asyncrl.CallFailed, match="has no 'nois'"):
            await run.set_attr("nois", 1)
        assert await run.get_attr("level") == [2] * 3
    with pytest.raises(NotRunning):
        await run.get_attr("level")
    said = [event["message"] for event in read_lines(run.dir / "events.jsonl") if event["event"] == "env_call"]
    assert said == [f"Every env got {call}." for call in ("set_level(1)", "noise = 0.5", "set_level(1, plus=1)")]

    async with asyncrl.start(dir="run", resume=True) as run:
        assert await run.get_attr("level") == [2] * 3 and await run.get_attr("noise") == [0.5] * 3


class Fragile(Levelled):
    """It can neither be built nor step while the file `down` exists. A `table` is the order to crash."""

    table = None

    def __init__(self, env_index):
        super().__init__(env_index)
        self.connect()

    def connect(self):
        if Path("down").exists():
            raise ConnectionError("down")

    def step(self, action):
        self.connect()
        if self.table is not None:
            os.abort()
        return super().step(action)

    def load(self, name):
        self.level = int(Path(name).read_text())


SMALL = {
    "env": {"count": 2},
    "workers": {"count": 1, "inference": "central"},
    "algo": {"rollout_steps": 8, "epochs": 1},
}


@pytest.mark.slow
async def test_a_call_in_an_outage_is_kept_for_later_and_one_that_stops_a_resume_is_named(tmp_path):
    (tmp_path / "level").write_text("7")
    async with asyncrl.start(env("Fragile", "test_calls"), dir="run", total_steps=10**9, **SMALL) as run:
        await until(lambda: run.status()["steps"])
        (tmp_path / "down").touch()
        await until(lambda: run.status()["outage"])
        assert await run.call("load", "level") == [None, None]
        (tmp_path / "down").unlink()
        await until(lambda: not run.status()["outage"])
        assert await run.get_attr("level") == [7, 7]
    (tmp_path / "level").unlink()
    with pytest.raises(asyncrl.RunFailed, match=r"remembers: 'load'.* delete calls\.pickle"):
        await asyncrl.train(dir="run", resume=True)


@pytest.mark.slow
async def test_a_crash_after_a_call_with_large_arguments_can_be_reproduced(cli):
    async with asyncrl.start(env("Fragile", "test_calls"), dir=cli.folder / "run", total_steps=10**9, **SMALL) as run:
        await until(lambda: run.status()["steps"])
        await run.set_attr("table", bytes(1_000_000))
        await until(lambda: run.status()["restarts"] >= 2)
    assert "SIGABRT" in cli("reproduce", "run", code=1).stdout


@pytest.mark.parametrize(("kind", "workers"), [("wrapped", 2), pytest.param("vector", 1, marks=pytest.mark.slow)])
async def test_no_call_leaves_the_envs_split(tmp_path, kind, workers):
    settings = {**SMALL, "env": {"count": 3, "vector": kind == "vector"}, "workers.count": workers}
    async with asyncrl.start(env(kind, "test_calls"), dir="run", total_steps=10**9, **settings) as run:
        await run.call("set_level", 1)
        with pytest.raises(asyncrl.CallFailed, match=r"(?s)no such level.*all are being rebuilt"):
            await run.call("set_level_but_in", 2, 5)
        assert await run.get_attr("level") == [1] * 3

        # Neither a caller that gives up nor a result that cannot be sent keeps a call from being remembered.
        calling = asyncio.create_task(run.call("set_level_slowly", 3))
        await until((tmp_path / "called").exists)
        calling.cancel()
        assert await run.get_attr("level") == [3] * 3
        await run.restart_worker(0)
        assert await run.get_attr("level") == [3] * 3
        with pytest.raises(asyncrl.CallFailed, match=r"(?s)cannot send back the result.*is remembered"):
            await run.call("set_level_slowly", 4)
        assert run.status()["restarts"] == 0


async def test_a_call_that_does_not_fit_is_explained_and_costs_nothing():
    async with asyncrl.start(env("wrapped", "test_calls"), dir="run", total_steps=10**9, **SMALL) as run:
        await run.get_attr("level")
        pid = run.status()["workers"][0]["pid"]
        for call, expected in (
            (lambda: run.call("set_lvel", 1), "Did you mean set_level"),
            (lambda: run.call("set_level"), "missing 1 required positional argument"),
            (lambda: run.call("level"), "Use get_attr or set_attr"),
            (lambda: run.set_attr("set_level", 1), "is a method"),
            (lambda: run.set_attr("unwrapped", 1), "has no setter"),
        ):
            with pytest.raises(asyncrl.CallFailed, match=expected) as failure:
                await call()
            assert ".py" not in str(failure.value)
        for words, expected in ((["reset"], "Only its worker"), (["set_level", threading.Lock()], "cannot be sent")):
            with pytest.raises(asyncrl.ConfigError, match=expected):
                await run.call(*words)
        assert await run.call("set_level", 1) == [0, 1] and run.status()["workers"][0]["pid"] == pid
