"""What containers, schedulers, scrapers and other processors expect of a run."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import asyncrl
from asyncrl.collection.cluster.variables import drop_rays_thread_count
from asyncrl.http import prometheus
from asyncrl.process import limits
from asyncrl.process.child import Child
from asyncrl.rollout import weights
from tests.harness import eventually

GB = 1 << 30


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": GB, "cpu.max": "250000 100000"}),
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/step_0/cpu.max": "max 100000",
                "slurm/job_7/memory.max": GB,
                "slurm/job_8/memory.max": 1,
                "slurm/memory.max": 2 * GB,
                "slurm/cpu.max": "300000 100000",
            },
        ),
        (
            "4:memory:/slurm/job_7\n3:cpu,cpuacct:/slurm/job_7\n2:pids:/other",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": GB,
                "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/slurm/cpu.cfs_quota_us": 300000,
                "cpu,cpuacct/slurm/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_the_tightest_control_group_sets_the_limits(tmp_path, monkeypatch, membership, files):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for allowed, expected in ((32, 3), (2, 2)):
        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self, n=allowed: range(n), raising=False)
        assert (limits.memory_limit(), limits.cpu_count()) == (GB, expected)


@pytest.mark.parametrize(("sent", "requeued"), [(signal.SIGUSR1, True), (signal.SIGTERM, False)])
def test_the_slurm_script_requeues_at_the_time_limit_and_not_when_cancelled(tmp_path, sent, requeued):
    page = (Path(__file__).parents[1] / "docs/cluster.md").read_text()
    script = re.search(r"(?s)#!/bin/bash.*?(?=```)", page)[0]
    stand_ins = """
        ray() { printf ' node_%s\\n' 1 2 3 4; }
        srun() { :; }
        scontrol() { test -e saved && touch requeued; }
        asyncrl() { trap 'touch saved; exit' TERM; sleep 0.2; touch started; while :; do sleep 0.02; done; }
    """
    with subprocess.Popen(["bash", "-c", stand_ins + script], stdout=subprocess.DEVNULL) as job:
        eventually((tmp_path / "started").exists)
        job.send_signal(sent)
    assert "--signal=B:USR1@" in script
    assert (tmp_path / "saved").exists() and (tmp_path / "requeued").exists() == requeued


@pytest.mark.parametrize(("nodes_own", "expected"), [({"OMP_NUM_THREADS": "4"}, "4"), ({}, None)])
def test_only_rays_own_thread_count_is_dropped(monkeypatch, nodes_own, expected):
    raylet = SimpleNamespace(name=lambda: "raylet", environ=lambda: nodes_own)
    monkeypatch.setattr(psutil.Process, "parents", lambda self: [raylet])
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    drop_rays_thread_count()
    assert os.environ.get("OMP_NUM_THREADS") == expected


def test_weights_are_fenced_from_the_stamps_around_them(monkeypatch):
    board, seen = weights.WeightBoard({"w": ((1,), "int64")}, 1, np.zeros), []
    board.publish({"w": [10]})
    monkeypatch.setattr(weights, "_fence", lambda: seen.append((board._stamps[0], board._copies[0]["w"][0])))
    board.publish({"w": [20]})
    board.read(lambda found: seen.append("copy"))
    assert seen == [(0, 10), (0, 20), (2, 20), "copy", (2, 20)]


async def test_counters_never_fall_and_stacks_may_race_a_stop(monkeypatch):
    async def steps(count):
        with monkeypatch.context() as patch:
            status = {**run.status(), "steps": count}
            patch.setattr(run.lifetime, "snapshot", lambda: status)
            families = text_string_to_metric_families((await prometheus.render(run)).decode())
        return next(family.samples[0].value for family in families if family.name == "asyncrl_steps")

    async def slow_dump(child, wait_s):
        asked.set()
        await run.lifetime.done.wait()
        return True

    asked = asyncio.Event()
    async with asyncrl.start("CartPole-v1", dir="run", env={"count": 1}) as run:
        assert [await steps(count) for count in (500, 200, 600)] == [500, 500, 600]
        shutil.copytree("run", "killed", ignore=shutil.ignore_patterns(".*"))  # what a kill would leave now
        while run.state != "running":
            await asyncio.sleep(0.05)
        monkeypatch.setattr(Child, "_await_dump", slow_dump)
        stacks = asyncio.create_task(run.stacks())
        await asked.wait()
        await run.stop()
        for found in (await stacks, await run.stacks()):
            assert all(" no " in process["stack"] for process in found[1:])
    async with asyncrl.start("CartPole-v1", dir="killed", resume=True) as run:
        assert [await steps(count) for count in (0, 700)] == [600, 700]
