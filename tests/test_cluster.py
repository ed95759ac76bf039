"""Env workers on a real Ray cluster."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.collection.cluster.messages import Loss, Node
from asyncrl.collection.cluster.scheduling import Scheduler, cpus_for, spread
from asyncrl.collection.cluster.sources import gather_code
from asyncrl.context import Context
from asyncrl.errors import Fault
from tests.harness import ROOT, env, eventually, lacking, need
from tests.ray_cluster import ADDRESS, Cluster, namespaces_work
from tests.test_agents import WITNESS, audit, game
from tests.unlucky import KINDS

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.timeout(400)]
ON_RAY = (f"cluster.address={ADDRESS}", "env.count=4", "total_steps=1e9", "learner.compile=false", "seed=1")
MINE = """
import os, socket, subprocess, time
from counting import Counting

class Mine(Counting):
    def __init__(self, env_index, broken=None):
        super().__init__(env_index)
        self.broken, self.claim = broken, socket.socket(socket.AF_UNIX)
        if broken:  # a frozen node cannot give its indices back, so that test leaves this out
            self.claim.bind(f"\\0env-{env_index}")  # the nodes share a network, so this fails if two hold one index
        subprocess.run("setsid sleep 987 &", shell=True)

    def close(self):
        self.claim.close()

    def step(self, action):
        time.sleep(0.001)
        if self.broken and os.path.exists(self.broken):
            os.remove(self.broken)
            raise OSError("the simulator is down")
        return super().step(action)
"""
GATED = """
import os, time
from counting import Counting

class Gated(Counting):
    def __init__(self, env_index):
        super().__init__(env_index)
        while env_index and os.path.exists("gate"):  # in the run's working directory
            time.sleep(0.05)
"""


@contextlib.contextmanager
def started_cluster():
    need("ray")
    if not namespaces_work():
        lacking("network, mount and process namespaces (root, util-linux and iproute2)")
    with Cluster() as started:
        shutil.copy(ROOT / "tests/counting.py", started.private)
        (started.private / "mine.py").write_text(MINE)
        yield started


@pytest.fixture(scope="module")
def cluster():
    with started_cluster() as started:
        yield started


def start(cli, cluster, *words):
    return cli.start(f"{cluster.private}/mine.py:Mine", *ON_RAY, *words, prefix=cluster.prefix)


def until(run, condition):
    """The HTTP API is inside the namespace, so this reads the status from its file."""

    def check():
        path = run.dir / "status.json"
        return path.exists() and condition(status := json.loads(path.read_text())) and status

    return run.wait_for(check)


def training_on(run, *nodes):
    """Wait until just these nodes have workers, and each of those has made further rollouts."""
    names = {node.name for node in nodes}
    before = until(run, lambda status: status["steps"] and {w["node"] for w in status["workers"]} - {None} == names)
    pairs = lambda status: zip(status["workers"], before["workers"], strict=False)  # noqa: E731
    return until(run, lambda status: all(now["steps"] > then["steps"] for now, then in pairs(status) if now["node"]))


def ours_on(node):
    return [command for command in node.commands() if "asyncrl.process" in command or "sleep 987" in command]


@pytest.mark.parametrize("name", ["ppo", "impala", "dqn"])
def test_it_learns_across_two_nodes_and_survives_the_loss_of_one(cli, cluster, name):
    first, second = cluster.keep_nodes(2)
    algo = env("Audited", "algorithms") if name == "ppo" else name
    slow_start = ("algo.name=" + algo, "algo.rollout_steps=32", "algo.gamma=0.5", "algo.lr=1e-9", "workers.count=2")
    run = start(cli, cluster, *slow_start, "env.kwargs.broken=none")
    assert training_on(run, first, second)["return_mean"] < 3
    second.kill()
    assert f"Node {second.name} was lost" in run.event("fault")["message"]
    status = training_on(run, first)
    assert status["restarts"] == 1
    subprocess.run([*cluster.prefix, sys.executable, "-m", "asyncrl", "set", run.dir, "algo.lr=3e-3"], check=True)
    until(run, lambda status: status["return_mean"] > 4)  # random play earns 1.9, and the best 5.2
    assert len(run.stop().events("fault")) == 1
    assert not ours_on(first)


def test_several_agents_learn_from_their_own_transitions_and_meet_opponents_that_only_the_head_has(cli, cluster):
    need("pettingzoo")
    cluster.keep_nodes(2)
    words = (*ON_RAY, "workers.count=2", "algo.rollout_steps=8", "algo.epochs=1", WITNESS)
    cli.run(game("InTurn"), *words, "env.kwargs.faults=0.01", "total_steps=2000", dir="turns", prefix=cluster.prefix)
    seen = audit()
    assert all(seen[what] > 5 for what in ("cut", "terminated", "truncated", "agent 0", "agent 1", "agent 2"))

    duel = (game("Duel"), *words, "algo.lr=0.02")
    run = cli.run(*duel, "total_steps=4000", dir="duel", prefix=cluster.prefix)
    assert run.metrics[-1]["rating"] > 100 and run.metrics[-1]["snapshots"] > 3
    shutil.copytree(run.dir, hidden := cluster.private / "duel")
    run = cli.run(*duel, "algo.lr=0", f"agents.fixed.player_1={hidden}", "total_steps=300", prefix=cluster.prefix)
    assert run.metrics[-1]["return/player_0"] < -0.5


def test_faults_stacks_and_a_killed_driver(cli, cluster):
    nodes, broken = cluster.keep_nodes(2), cluster.home / "broken"
    run = start(cli, cluster, f"env.kwargs.broken={broken}")
    assert len(training_on(run, *nodes)["workers"]) == 4  # the env mostly waits
    broken.touch()
    fault = run.event("fault")
    assert "the simulator is down" in fault["message"]
    assert fault["node"] in {node.name for node in nodes}
    assert fault["where"].startswith(f"{cluster.private}/mine.py:")
    assert training_on(run, *nodes)["restarts"] == 1
    command = [*cluster.prefix, sys.executable, "-m", "asyncrl", "stacks", run.dir]
    assert f"worker 1 on {nodes[0].name[:-1]}" in subprocess.run(command, capture_output=True, text=True).stdout
    assert all(any("sleep 987" in command for command in ours_on(node)) for node in nodes)
    run.process.kill()
    eventually(lambda: not any(map(ours_on, nodes)), timeout_s=10, what="the nodes to be clean")


def test_envs_leave_a_frozen_or_cut_off_node_and_a_newcomer_is_used(cli, cluster):
    [first] = cluster.keep_nodes(1)
    run = start(cli, cluster, "cluster.node_timeout_s=8", "cluster.wait_timeout_s=40")
    training_on(run, first)
    second = cluster.add_node()
    assert training_on(run, first, second)["restarts"] == 0
    first.send(signal.SIGSTOP)
    assert f"Node {first.name} was lost" in run.event("fault")["message"]
    until(run, lambda status: all(worker["node"] == second.name for worker in status["workers"]))
    training_on(run, second)
    first.kill()

    cluster.cut_off(second)
    until(run, lambda status: "waiting for a node" in (status["waiting_for"] or ""))
    eventually(lambda: not ours_on(second), timeout_s=15, what="the node to close its envs by itself")
    summary = run.end(1).summary
    assert "found no node" in summary["error"]["message"]
    assert summary["checkpoint"]["steps"] == summary["steps"]
    second.kill()


def test_a_run_starts_without_a_node_that_dies_and_no_deadline_runs_in_a_pause(cli, cluster):
    first, second = cluster.keep_nodes(2)
    (cluster.private / "gated.py").write_text(GATED)
    (cli.folder / "gate").touch()
    words = (f"{cluster.private}/gated.py:Gated", *ON_RAY, "cluster.wait_timeout_s=15")
    run = cli.start(*words, prefix=cluster.prefix)
    until(run, lambda status: {w["node"] for w in status["workers"] if w["pid"]} == {first.name, second.name})
    second.kill()
    run.wait_for(lambda: f"Node {second.name} was lost" in run.stderr)
    (cli.folder / "gate").unlink()
    assert len(training_on(run, first)["workers"]) == 2  # the other has no CPU to go to

    command = [*cluster.prefix, sys.executable, "-m", "asyncrl"]
    subprocess.run([*command, "pause", run.dir], check=True)
    first.kill()
    until(run, lambda status: not any(worker["node"] for worker in status["workers"]))
    time.sleep(16)
    subprocess.run([*command, "unpause", run.dir], check=True)
    assert "found no node" in run.end(1).summary["error"]["message"]


def test_the_sources_that_are_sent_follow_relative_imports(tmp_path):
    sources = {"env.py": "from lib.a import x", "lib/a.py": "from . import b", "lib/b.py": "from .sub.c import y"}
    sources |= {"lib/sub/c.py": "from ..d import z", "lib/d.py": ""}
    (tmp_path / "lib/sub").mkdir(parents=True)
    for name, text in {**sources, "lib/secret.py": ""}.items():
        (tmp_path / name).write_text(text)
    context = Context.create(asyncrl.Config(env={"id": f"{tmp_path}/env.py:Env"}), 0)
    assert gather_code(context.recipe).files.keys() == {str(tmp_path / name) for name in sources}


def test_a_package_that_a_node_lacks_is_named(cli, cluster, monkeypatch):
    [node] = cluster.keep_nodes(1)
    (site := cluster.private / "site").mkdir()
    (site / "only_here.py").touch()
    (cluster.private / "needy.py").write_text("import only_here")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    run = cli.run(f"{cluster.private}/needy.py:Env", *ON_RAY, prefix=cluster.prefix, code=1)
    assert f"node {node.name}" in run.stderr
    assert "No module named 'only_here'" in run.stderr


def test_a_node_without_asyncrl_is_refused(cli, cluster):
    cluster.keep_nodes(0)
    node = cluster.add_node(hidden=Path(asyncrl.__file__).parent)
    run = cli.run("CartPole-v1", *ON_RAY, prefix=cluster.prefix, code=2)
    assert f"Node {node.name} cannot host workers" in run.stderr
    assert "No module named 'asyncrl." in run.stderr
    node.kill()


def test_an_address_where_nothing_answers_is_refused(cli, cluster):
    run = cli.run("CartPole-v1", "cluster.address=127.0.0.1:9", prefix=cluster.prefix, code=2)
    assert "No Ray cluster answers at cluster.address=127.0.0.1:9" in run.stderr


def test_a_program_that_uses_ray_keeps_its_connection_and_its_signals(cluster, tmp_path):
    cluster.keep_nodes(1)
    shutil.copy(ROOT / "tests/counting.py", cluster.private / "beside.py")
    script = f"""
        import signal, sys, asyncrl, beside
        settings = dict(total_steps=2000, seed=1, deterministic=True, algo=dict(rollout_steps=16, epochs=1))
        here = asyncrl.train(beside.Counting, dir="here", **settings)
        assert "ray" not in sys.modules
        import ray
        ray.init("{ADDRESS}")
        job, handler, kept = ray.get_runtime_context().get_job_id(), signal.getsignal(signal.SIGTERM), ray.put(7)
        there = asyncrl.train(beside.Counting, dir="there", cluster=dict(address="auto"), **settings)
        assert (job, handler, 7) == (ray.get_runtime_context().get_job_id(), signal.getsignal(15), ray.get(kept))
        assert all(worker["node"] for worker in there["workers"])
        assert here["steps"] == there["steps"] == 2048
    """
    (cluster.private / "program.py").write_text(textwrap.dedent(script))
    done = subprocess.run([*cluster.prefix, sys.executable, cluster.private / "program.py"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@given(st.integers(0, 80), st.lists(st.sampled_from([0, 0.25, 1, 2, 8]), max_size=5), st.sampled_from([1, 3, 32]))
def test_no_node_is_overbooked_and_no_worker_waits_beside_room(count, cpus, per_cpu):
    nodes = [Node(str(i), str(i), free) for i, free in enumerate(cpus)]
    shares = spread(range(count), nodes, {}, per_cpu)
    housed = [worker for share in shares.values() for worker in share]
    assert len(housed) == len(set(housed)) == min(count, sum(int(free * per_cpu) for free in cpus))
    assert all(cpus_for(len(share), per_cpu) <= node.free_cpus for node, share in shares.items())


def test_a_lost_node_is_avoided_until_ray_has_noticed_and_for_good_if_it_keeps_failing():
    scheduler, node, fault = Scheduler(), Node("a", "a", 1), Fault("crash", "was lost")
    assert scheduler.newcomer([node]) == node and scheduler.newcomer([node]) is None
    scheduler.changed(0)
    assert [scheduler.usable([node], now) for now in (1, 2)] == [[], [node]]
    assert not scheduler.lost(node, Loss("", answered=True, silent=True), fault, 10, None, 300)
    assert [scheduler.usable([node], now) for now in (50, 101)] == [[], [node]]
    assert not scheduler.is_news(node, Loss("", answered=False))
    verdicts = [scheduler.lost(node, Loss("", answered=True), fault, now, None, 300) for now in (102, 103)]
    assert [bool(verdict) for verdict in verdicts] == [False, True] and scheduler.usable([node], 1e9) == []


@pytest.mark.slow
def test_envs_on_nodes_outlive_crashes_and_an_outage_and_lose_no_step(cli, cluster):
    nodes, down, tally = cluster.keep_nodes(2), cluster.home / "down", cluster.home / "tally"
    kwargs = f"env.kwargs={{one_in: 1500, how: segfault, down: {down}, tally: {tally}}}"
    words = (kwargs, f"algo.name={env('Audited', 'algorithms')}", "algo.epochs=1", "algo.rollout_steps=8")
    run = cli.start(
        *KINDS["plain"], *ON_RAY, *words, "env.count=32", "workers.restart_backoff_s=1", prefix=cluster.prefix
    )
    training_on(run, *nodes)
    until(run, lambda status: status["steps"] > 30_000)
    down.touch()
    assert (
        "starting up" in until(run, lambda status: (status["outage"] or {}).get("envs_down") == 32)["outage"]["cause"]
    )
    down.unlink()
    until(run, lambda status: status["outage"] is None)
    status = training_on(run, *nodes)
    assert run.events("regrouped") and sum(worker["envs"] for worker in status["workers"]) == 32
    assert run.stop().metrics[-1]["audited"] >= 0.97 * tally.stat().st_size


@pytest.mark.slow
def test_calls_reach_the_nodes_and_their_faults_can_be_reproduced(cluster):
    cluster.keep_nodes(2)
    shutil.copy(ROOT / "tests/fated.py", cluster.private)
    script = f"""
        import asyncio, asyncrl
        async def main():
            settings = dict(env=dict(count=4, kwargs=dict(one_in=None)), cluster=dict(address="{ADDRESS}"))
            target = "{cluster.private}/fated.py:Fated"
            async with asyncrl.start(target, dir="run", total_steps=10**9, **settings) as run:
                await run.set_attr("level", 7)
                await run.set_attr("one_in", 2000)
                while run.status()["restarts"] < 20:
                    await asyncio.sleep(0.1)
                await run.restart_worker(0)
                assert await run.get_attr("level") == [7] * 4
        asyncio.run(main())
    """
    done = subprocess.run([*cluster.prefix, sys.executable, "-c", textwrap.dedent(script)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    for number in ("1", "20"):
        again = subprocess.run([sys.executable, "-m", "asyncrl", "reproduce", "run", number], capture_output=True)
        assert again.returncode == 1 and b"ArithmeticError: history" in again.stdout, again.stderr.decode()


def test_without_its_head_a_run_saves_and_fails(cli):
    with started_cluster() as cluster:
        [node] = cluster.keep_nodes(1)
        run = start(cli, cluster, "cluster.node_timeout_s=8")
        training_on(run, node)
        cluster.head.kill()
        summary = run.end(1).summary
        assert "Ray head" in summary["error"]["advice"]
        assert summary["checkpoint"]["steps"] == summary["steps"]
        eventually(lambda: not ours_on(node), timeout_s=15, what="the node to close its envs by itself")
