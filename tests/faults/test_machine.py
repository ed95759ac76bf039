"""Small machines, full disks and other runs."""

import os
import resource
import subprocess
import sys

import psutil
import pytest

from asyncrl.files import append, replacing
from asyncrl.storage import checkpoints
from tests.harness import QUICK, env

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
    (saved,) = (run.dir / "checkpoints").iterdir()
    run.training()
    run.process.terminate()
    assert "steps were not saved" in run.end(1).summary["error"]["report"]
    assert list((run.dir / "checkpoints").iterdir()) == [saved] and checkpoints.read(saved)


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


def test_one_core_and_no_dev_shm_are_enough(cli):
    one_core = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    run = cli.start(env("Plain"), *QUICK, "model.hidden=[512,512]", prefix=one_core)
    status = run.training()
    assert len(status["workers"]) == 1
    for child in (status["learner"], *status["workers"]):
        process = psutil.Process(child["pid"])
        assert process.num_threads() <= 2  # one works, and one waits to be asked for the stack
        assert not [region.path for region in process.memory_maps() if region.path.startswith("/dev/shm")]
    run.stop()


def test_closed_standard_streams_are_harmless(cli):
    run = cli.run(*PLAIN, "total_steps=64", prefix=("sh", "-c", 'exec "$@" <&- >&- 2>&-', "-"))
    assert run.summary["steps"] == 64
