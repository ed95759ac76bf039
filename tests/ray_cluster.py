"""A real Ray head and nodes, in a network namespace that has only loopback.

Each node has an address, a process namespace and a view of the files of its own.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ADDRESS = "127.0.0.1:6379"
_RAY = (sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--object-store-memory=100000000")
# `ray start --address` refuses to run while Ray is held to loopback, so a node starts as in `ray.cluster_utils`.
_NODE = """
import signal
from ray._private.node import Node
from ray._private.parameter import RayParams
node = Node(RayParams(**{}), head=False, shutdown_at_exit=False, spawn_reaper=False)
print("Ray runtime started")
signal.pause()
"""
_AGREEMENT = """
import sys, time, ray
ray.init(sys.argv[1])
while True:
    free = ray._private.state.available_resources_per_node()
    alive = {node["NodeManagerAddress"]: free.get(node["NodeID"], {}) for node in ray.nodes() if node["Alive"]}
    if alive.keys() == {"127.0.0.1", *sys.argv[2:]} and all(alive[name].get("CPU") == 1 for name in sys.argv[2:]):
        break
    time.sleep(0.2)
"""


def namespaces_work():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run(["unshare", "-nmpf", "true"], capture_output=True).returncode == 0


class Cluster(contextlib.ExitStack):
    """`private` is a folder that the nodes see as empty."""

    def __init__(self):
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
        self.private, self.nodes, self._added = self.home / "private", [], 0
        self.private.mkdir()
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        (self.home / ".ray").mkdir()
        (self.home / ".ray/auth_token").write_text(secrets.token_hex(32))
        self._variables = {
            "RAY_AUTH_MODE": "token",
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_raylet_start_wait_time_s": "120",
            "RAY_worker_niceness": "0",  # at Ray's 15, the other tests on these cores would starve the nodes
        }

    def __enter__(self):
        script = "ip link set lo up && echo up && exec cat"
        holder = subprocess.Popen(["unshare", "-n", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(holder)
        assert holder.stdout.readline() == b"up\n"
        #: Put this before a command to run it on the head's machine.
        self.prefix = ("nsenter", f"--target={holder.pid}", "--net", "env", *map("=".join, self._variables.items()))
        try:
            self.head = self._start("127.0.0.1", [*_RAY, "--head", "--num-cpus=0", "--include-dashboard=false"])
        except BaseException:
            self.close()
            raise
        return self

    def add_node(self, hidden=None):
        """With one CPU. `hidden` is a further folder that it sees as empty."""
        self._added += 1
        name = f"127.0.0.{1 + self._added}"
        hide = "".join(f"mount -t tmpfs none {folder} && " for folder in (self.private, hidden) if folder) + '"$@"'
        apart = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", hide, "sh"]
        options = {"gcs_address": ADDRESS, "node_ip_address": name, "num_cpus": 1, "object_store_memory": 10**8}
        options |= {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
        self.nodes.append(self._start(name, [*apart, sys.executable, "-c", _NODE.format(options)]))
        return self.nodes[-1]

    def keep_nodes(self, count):
        """Returns once Ray lists just these, all idle. It takes seconds to notice a loss, which a run would report."""
        self.nodes = [node for node in self.nodes if node.process.poll() is None]
        while len(self.nodes) > count:
            self.nodes.pop().kill()
        while len(self.nodes) < count:
            self.add_node()
        command = [*self.prefix, sys.executable, "-c", _AGREEMENT, ADDRESS, *(node.name for node in self.nodes)]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        return list(self.nodes)

    def cut_off(self, node):
        subprocess.run([*self.prefix, "ip", "route", "add", "table", "local", "blackhole", node.name], check=True)

    def _start(self, name, command):
        log = self.home / f"{name}.log"
        with log.open("wb") as file:
            environment = {k: v for k, v in os.environ.items() if k != "ASYNCRL_TEST_TAG"} | {"PYTHONUNBUFFERED": "1"}
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            node = Node(name, subprocess.Popen([*self.prefix, *command], cwd=self.home, env=environment, **streams))
        self.callback(node.kill)
        give_up = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert node.process.poll() is None and time.monotonic() < give_up, log.read_text()
            time.sleep(0.1)
        return node


class Node:
    def __init__(self, name, process):
        self.name, self.process = name, process

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []

    def commands(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found

    def send(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.process.kill()
        self.process.wait()
