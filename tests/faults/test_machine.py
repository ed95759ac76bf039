"""Small machines, full disks and other runs."""

import os
import resource
import subprocess
import sys

import psutil
import pytest

from asyncrl.files import append, replacing
from asyncrl.storage import checkpoints
from asyncrl.storage.whereabouts import current_path
from tests.harness import QUICK, env, lacking

PLAIN = (env("Plain"), *QUICK, "env.kwargs.delay_s=0.002")


@pytest.mark.slow
def test_one_directory_takes_one_run_and_one_machine_takes_two(cli):
    first, second = cli.start(*PLAIN, dir="a"), cli.start(*PLAIN, dir="b")
    first.training()
    assert "in use by a live run" in cli("run", "--resume", "--dir", "a", code=2).stderr
    first.stop()
    assert second.training()["restarts"] == 0
    second.stop()


def test_a_full_disk_is_reported_and_destroys_nothing(cli):
    """A limit on file size makes writes fail part-way, as a full disk does."""
    run = cli.start(*PLAIN, "checkpoint.every_s=0.3", "checkpoint.keep=1")
    run.event("checkpoint")
    resource.prlimit(run.status()["learner"]["pid"], resource.RLIMIT_FSIZE, (10_000, 10_000))
    assert "could not write a checkpoint: File too large" in run.event("fault")["message"]
    (saved,) = checkpoints.listing(run.dir / "checkpoints")
    run.training()
    run.process.terminate()
    assert "steps were lost" in run.end(1).summary["error"]["report"]
    assert {path.name for path in saved.parent.iterdir()} == {saved.name, "best.ckpt"} and checkpoints.read(saved)


@pytest.mark.slow
def test_room_is_kept_for_the_last_checkpoint_and_the_summary(cli):
    """The run has a small file system of its own, and its env takes every byte that comes free."""
    if subprocess.run(["sh", "-c", "unshare -Urm mount -t tmpfs none ."], capture_output=True).returncode:
        lacking("user namespaces")
    (cli.folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=4m none disk && "$@" && rm disk/junk && cp -r disk/run run'
    words = (env("Hoarder", "keeping"), *QUICK, "total_steps=640", "checkpoint={every_s: 0.2, keep: 1}")
    stderr = cli.run(*words, dir="disk/run", prefix=("unshare", "-Urm", "sh", "-c", script, "-")).stderr
    assert "No space left" in stderr
    status = cli.json("status", "run")
    assert (status["state"], status["steps"]) == ("finished", 640)
    assert checkpoints.find(cli.folder / "run")[0].meta["progress"]["steps"] == 640


@pytest.mark.slow
def test_a_run_follows_its_directory_when_that_is_renamed(cli):
    run = cli.start(*PLAIN)
    run.training()
    run.dir = run.dir.rename(cli.folder / "renamed")
    cli("stop", "renamed")
    summary = run.end().summary
    assert summary["dir"] == str(run.dir) and not summary["faults"] and not (cli.folder / "run").exists()
    assert checkpoints.find(run.dir)[0].meta["progress"]["steps"] == summary["steps"] == run.metrics[-1]["steps"]


def test_a_run_whose_directory_was_deleted_keeps_out_of_its_successors(tmp_path):
    (folder := tmp_path / "run").mkdir()
    with (folder / ".lock").open("ab") as lock:
        (folder / ".lock").unlink()
        assert current_path(folder, lock) == folder
        (folder / ".lock").touch()
        elsewhere = current_path(folder, lock)
        assert elsewhere != folder and elsewhere.is_dir() and current_path(elsewhere, lock) == elsewhere


def test_failed_writes_leave_whole_files(tmp_path):
    path, limits = tmp_path / "file", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_bytes(b"line\n")
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            append(path, b"another line\n")
        with pytest.raises(OSError, match="too large"), replacing(path) as file:
            file.write(b"new content")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"line\n"


def test_a_kill_in_mid_checkpoint_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    code = (
        "import os, pathlib, asyncrl.files\n"
        "with asyncrl.files.replacing(pathlib.Path('file')) as file: file.write(b'new'); file.flush(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert (tmp_path / "file").read_bytes() == b"old"


def test_what_the_machine_cannot_hold_is_refused_with_the_numbers(cli):
    low_limit = ("sh", "-c", 'ulimit -n 64 && exec "$@"', "-")
    stderr = cli.run(*PLAIN, "env.count=30", "workers.count=30", prefix=low_limit, code=2).stderr
    assert "file descriptors" in stderr and "limit of 64" in stderr
    stderr = cli.run(*PLAIN, "env.kwargs.size=1000", "algo.rollout_steps=1e9", code=2).stderr
    assert "GB of memory" in stderr and "algo.rollout_steps (1000000000)" in stderr


@pytest.mark.slow
def test_one_core_and_no_dev_shm_are_enough(cli):
    one_core = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    run = cli.start(env("Plain"), *QUICK, "model.hidden=[512,512]", prefix=one_core)
    status = run.training()
    assert len(status["workers"]) == 1
    for child in (status["learner"], *status["workers"]):
        process = psutil.Process(child["pid"])
        # One works and one waits to be asked for the stack. The learner's third waits to save at a stop.
        assert process.num_threads() <= (3 if child is status["learner"] else 2)
        assert not [region.path for region in process.memory_maps() if region.path.startswith("/dev/shm")]
    run.stop()


@pytest.mark.slow
def test_closed_standard_streams_are_harmless(cli):
    run = cli.run(*PLAIN, "total_steps=64", prefix=("sh", "-c", 'exec "$@" <&- >&- 2>&-', "-"))
    assert run.summary["steps"] == 64
