"""Checkpoints and resuming."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import asyncrl
from asyncrl.policy.saved import read_tensors
from asyncrl.storage import checkpoints
from tests.harness import QUICK, Cli, env, read_lines
from tests.test_cli import contents

pytestmark = pytest.mark.xdist_group("resume")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A finished run of 640 steps, with a checkpoint at 320 as well."""
    with Cli(tmp_path_factory.mktemp("original")) as cli:
        cli.run(env("Plain"), *QUICK, "total_steps=320", "algo.lr=0.01", "--resume")
        return cli.run("--resume", "total_steps=640").dir


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "run"))


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_everything_continues(cli, folder):
    first, second = (read_tensors(checkpoints.read(path)) for path in checkpoints.listing(folder / "checkpoints")[::-1])
    assert (first["optimizer.steps"], second["optimizer.steps"]) == (10, 20)
    assert second["model.encoder.parts.0.moments.count"] == second["scale_rewards.moments.count"] == 640

    run = cli.run("--resume", "total_steps=672", "algo.lr=0")
    third = read_tensors(checkpoints.find(folder)[0])
    assert all(torch.equal(third[name], second[name]) for name in second if "layers" in name)
    assert [row["steps"] for row in run.metrics] == list(range(32, 673, 32))
    assert run.metrics[10]["lr"] == pytest.approx(0.01 * (1 - 320 / 640))
    for counter in ("updates", "episodes", "elapsed_s"):
        assert (column := [row[counter] for row in run.metrics]) == sorted(column)

    again = cli.run("--resume")  # a requeued job that had finished
    assert again.summary["steps"] == 672 and "Finished" not in again.stderr
    assert "already reached total_steps" in again.stderr


@pytest.mark.slow
def test_scores_of_another_env_do_not_count_and_every_change_is_listed(cli, folder):
    run = cli.run("--resume", "total_steps=704", "env.kwargs.reward=0.5", "stop_at_return=9")
    assert (run.summary["reason"], run.summary["return_mean"]) == ("total_steps", 5)
    for expected in ("env.kwargs.reward was not set and is now 0.5", "total_steps was 640 and is now 704", "lr=0.01"):
        assert expected in run.stderr
    assert run.events("resumed")[-1]["changed"] == ["total_steps", "stop_at_return", "env.kwargs.reward"]
    assert "reward: 0.5" in checkpoints.find(folder, best=True)[0].meta["config"]
    assert "reward: 0.5" not in checkpoints.read(folder / "checkpoints/best-before-step-640.ckpt").meta["config"]


@pytest.mark.slow
def test_with_only_the_best_left_the_run_goes_on_from_it(cli, folder):
    for path in checkpoints.listing(folder / "checkpoints"):
        path.unlink()
    run = cli.run(env("Plain"), "--resume", "total_steps=672")
    assert "Only best.ckpt is left" in run.stderr
    assert run.events("started")[-1]["steps"] == checkpoints.find(folder, best=True)[0].meta["progress"]["steps"] > 0


def test_a_damaged_checkpoint_falls_back_and_sets_metrics_aside(cli, folder):
    damage(folder / "checkpoints/step-000000000640.ckpt")
    with pytest.warns(UserWarning, match="previous checkpoint"):
        asyncrl.load_policy(folder)
    run = cli.run("--resume", "total_steps=480", "checkpoint.keep=1")
    assert "step-000000000640.ckpt cannot be read" in run.stderr and "Resuming from step 320" in run.stderr
    assert [row["steps"] for row in run.metrics] == list(range(32, 481, 32))
    assert [row["steps"] for row in read_lines(folder / "metrics.set-aside.jsonl")] == list(range(352, 641, 32))
    assert [path.name for path in checkpoints.listing(folder / "checkpoints")] == ["step-000000000480.ckpt"]


def test_with_no_checkpoint_that_loads_nothing_is_touched(cli, folder):
    newer, older = checkpoints.listing(folder / "checkpoints")
    damage(newer)
    older.write_bytes(older.read_bytes()[:1000])
    before = contents(folder)
    assert "No checkpoint loads" in cli.run("--resume", code=1).stderr
    assert contents(folder) == before


def test_a_run_that_left_no_status_is_shown_at_its_checkpoint(cli, folder):
    (folder / "summary.json").unlink()
    assert cli.json("status", folder).items() >= {"state": "failed", "steps": 640}.items()


def test_a_newer_format_is_not_taken_for_damage(folder, monkeypatch):
    newest = checkpoints.find(folder)[0]
    with monkeypatch.context() as later_release:
        later_release.setattr(checkpoints, "FORMAT", 99)
        newest.write()
    with pytest.raises(asyncrl.RunFailed, match="has format 99"):
        asyncrl.train(dir=folder, resume=True)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("env.kwargs.size=3", "observation is Box(3,) float32, expected Box(2,) float32"),
        ("model.hidden=[8]", "model settings do not fit"),
        ("model.activation=relu", "model settings do not fit"),
    ],
)
def test_what_does_not_fit_is_refused_and_changes_nothing(cli, folder, change, expected):
    def kept():
        return {
            path: data for path, data in contents(folder).items() if path.suffix != ".log" and "events" not in path.name
        }

    before = kept()
    assert expected in cli.run("--resume", "total_steps=1000", change, code=2).stderr
    assert kept() == before


def test_a_strangers_checkpoint_runs_none_of_its_code(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    checkpoint = checkpoints.find(folder)[0]
    torch.save({"model.x": Payload()}, state := io.BytesIO())
    replace(checkpoint, state=state.getvalue()).write()
    with pytest.raises(asyncrl.CheckpointError, match="other than tensors"):
        asyncrl.load_policy(folder)

    (tmp_path / "theirs.py").write_text("open('ran', 'w').close()")
    for setting, code in (("encoder: null", "encoder: theirs.py:f"), ("name: ppo", "name: theirs.py:A")):
        config = checkpoint.meta["config"].replace(setting, code)
        replace(checkpoint, meta={**checkpoint.meta, "config": config}).write()
        with pytest.raises(asyncrl.CheckpointError, match="trust_code=True"):
            asyncrl.load_policy(folder)
    assert not (tmp_path / "ran").exists()
