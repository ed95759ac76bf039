"""Speed, bytes and CPU per step with the workers on three Ray nodes, all in one network namespace. Needs root.

python -m benchmarks.cluster
"""

import contextlib
import time
from pathlib import Path

import psutil

from benchmarks.live import running
from benchmarks.workloads import WORKLOADS
from tests.ray_cluster import ADDRESS, Cluster

WINDOW_S = 20


def _cpu_s(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def _sent_bytes(pid: int) -> int:
    """All traffic in the namespace, with what never leaves a node, such as requests to its inference server."""
    return int(Path(f"/proc/{pid}/net/dev").read_text().partition("lo:")[2].split()[0])


def measure(cluster: Cluster, name: str) -> None:
    workload = WORKLOADS[name]
    with running(
        *workload.words(), f"cluster.address={ADDRESS}", "learner.compile=false", prefix=cluster.prefix
    ) as run:
        run.wait_for(lambda: len(run.lines()) >= 2)
        supervisor = psutil.Process(run.process.pid)
        children = {" ".join(child.cmdline()): child for child in supervisor.children()}
        link, learner = (next(c for line, c in children.items() if role in line) for role in (":RayDriver", ":Learner"))
        hosts = [p for node in cluster.nodes for p in node.processes() if p.name().startswith("ray::NodeAgent")]
        groups = {"supervisor": [supervisor], "link": [link], "learner": [learner], "hosts": hosts}
        first, start, sent = len(run.lines()), time.monotonic(), _sent_bytes(supervisor.pid)
        before = {role: _cpu_s(group) for role, group in groups.items()}
        time.sleep(WINDOW_S)
        spent = {role: _cpu_s(group) - before[role] for role, group in groups.items()}
        seconds, sent = time.monotonic() - start, _sent_bytes(supervisor.pid) - sent
        rows = run.wait_for(lambda: len(rows := run.lines()[first:]) >= 2 and rows)
    rate = (rows[-1]["steps"] - rows[0]["steps"]) / (rows[-1]["elapsed_s"] - rows[0]["elapsed_s"])
    share = f" ({rate * workload.wait_s / workload.envs:.0%} of the limit)" if workload.wait_s else ""
    costs = ", ".join(f"{role} {1e6 * cpu_s / seconds / rate:.1f}" for role, cpu_s in spent.items())
    print(f"{name}: {rate:,.0f} steps/s{share}; per step {sent / seconds / rate:,.0f} bytes, and µs of CPU: {costs}")


if __name__ == "__main__":
    with Cluster() as started:
        started.keep_nodes(3)
        for workload_name in ("slow", "halfcheetah"):
            measure(started, workload_name)
