"""The child that is the run's Ray driver.

In a process of its own, Ray takes nobody's signal handlers or connection, cannot block or end the supervisor, and
ends the hosts when this process is killed.
"""

from __future__ import annotations

import select
import socket
import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from asyncrl.collection.cluster.messages import Incoming, Loss, Node, NodeAssignment, NodeCommands, NodeReport, Outgoing
from asyncrl.collection.cluster.node import NodeAgent
from asyncrl.errors import Phase
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.process.serve import Service
from asyncrl.process.system import Segment
from asyncrl.process.timing import StillTimer
from asyncrl.rollout.arena import ArenaPlan
from asyncrl.rollout.data import scatter

_LOOK_S = 1.0
_LEAST_START_S = 120.0
_CLOSE_S = 15.0
#: Else Ray, as an actor exits, kills its children and with them the janitor that would end their simulators.
_ACTOR_ENVIRONMENT = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}


@dataclass
class _Hired:
    charter: NodeAssignment
    actor: Any
    call: Any = None
    reports: int = 0
    closing: bool = False
    silence: StillTimer = field(default_factory=StillTimer)
    slots: dict[int, int] = field(default_factory=dict)
    versions: set[int] = field(default_factory=set)


class RayDriver(Service):
    def __init__(self, heartbeat: Heartbeat) -> None:
        super().__init__(heartbeat)
        self._hosts: dict[int, _Hired] = {}
        self._looked_at = 0.0

    def connect(self, address: str) -> list[Node]:
        self.heartbeat.enter(Phase.CLUSTER)
        if address != "auto":  # Ray would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port))).close()
        ray.init(address, log_to_driver=False)
        return self._nodes()

    def attach(self, segment: Segment, plan: ArenaPlan) -> None:
        self._arena = plan.open(segment.map())

    def exchange(self, outgoing: Outgoing, wait_s: float) -> Incoming:
        """Rollouts go straight into their slots. Once a host is lost or dismissed, nothing of its is written."""
        self.heartbeat.enter(Phase.CLUSTER)
        for number in outgoing.dismiss:
            self._dismiss(self._hosts[number])
        for charter in outgoing.hire:
            here = NodeAffinitySchedulingStrategy(charter.node.id, soft=False)
            options = {"num_cpus": charter.cpus, "scheduling_strategy": here, "runtime_env": _ACTOR_ENVIRONMENT}
            actor: Any = ray.remote(NodeAgent).options(**options).remote(charter)
            self._hosts[charter.number] = _Hired(charter, actor)
        for number, host in self._hosts.items():
            if host.call is None or number in outgoing.mail:
                self._post(host, outgoing.mail.get(number, NodeCommands()))
        incoming = self._listen(wait_s)
        if time.monotonic() - self._looked_at > _LOOK_S:
            incoming.nodes = self._nodes()
        return incoming

    def idle(self, channel: socket.socket) -> None:
        """A supervisor that is suspended is not gone, so its hosts are told to stay."""
        while not select.select([channel], [], [], _LOOK_S / 2)[0]:
            for host in self._hosts.values():
                host.actor.tell.remote(NodeCommands(), {})

    def close_hosts(self) -> list[NodeReport]:
        for host in self._hosts.values():
            self._dismiss(host)
        reports: list[NodeReport] = []
        while self._hosts:
            self.heartbeat.enter(Phase.CLUSTER)
            reports += self._listen(_LOOK_S / 4).reports.values()
        ray.shutdown()
        return reports

    def _nodes(self) -> list[Node]:
        self._looked_at, free = time.monotonic(), ray._private.state.available_resources_per_node()
        alive = [node for node in ray.nodes() if node["Alive"]]
        addresses = [node["NodeManagerAddress"] for node in alive]
        names = [
            a if addresses.count(a) == 1 else f"{a}/{n['NodeID'][:6]}" for a, n in zip(addresses, alive, strict=True)
        ]
        ids = [node["NodeID"] for node in alive]
        return [Node(key, name, free.get(key, {}).get("CPU", 0.0)) for key, name in zip(ids, names, strict=True)]

    def _dismiss(self, host: _Hired) -> None:
        if not host.closing:
            host.closing, host.call, host.silence = True, host.actor.close.remote(), StillTimer()

    def _post(self, host: _Hired, mail: NodeCommands) -> None:
        """Weights go with the first grant that needs them, so a node that has stalled is sent none."""
        host.slots |= {worker: grant.first_column for worker, grant in mail.grants.items()}
        wanted = {grant.version or self._arena.weights.latest for grant in mail.grants.values()}
        weights = dict(self._stored(version) for version in sorted(wanted - host.versions))
        host.versions = {*sorted({*host.versions, *weights})[-2:]} if weights else host.versions
        if host.call is None:  # a call costs Ray about a millisecond of CPU, so the answer rides on the next question
            host.call = host.actor.report.remote(mail, weights)
        else:
            host.actor.tell.remote(mail, weights)

    def _stored(self, version: int) -> tuple[int, Any]:
        """A copy for one node alone. Ray might fetch a shared one from another node, and wait if that has frozen."""
        copy: dict[str, Any] = {}
        version = self._arena.weights.read(lambda found: copy.update({k: v.copy() for k, v in found.items()}), version)
        return version, ray.put(copy)

    def _listen(self, wait_s: float) -> Incoming:
        incoming, calls = Incoming(), [host.call for host in self._hosts.values()]
        if not calls:
            time.sleep(wait_s)
            return incoming
        if ready := ray.wait(calls, timeout=wait_s)[0]:
            ready = ray.wait(calls, num_returns=len(calls), timeout=0)[0]
        for number, host in list(self._hosts.items()):
            timeout_s = host.charter.timeout_s
            limit_s = _CLOSE_S if host.closing else timeout_s if host.reports else max(timeout_s, _LEAST_START_S)
            loss = None
            if host.call in ready:
                try:
                    incoming.reports[number] = self._accept(host, ray.get(host.call))
                except ray.exceptions.RayError as error:
                    loss = Loss(_reason(error), host.reports > 0, unusable=getattr(error, "actor_init_failed", False))
            elif host.silence.sample(time.monotonic(), host.reports) >= limit_s:
                loss = Loss(f"it has not answered for {limit_s:g} s", host.reports > 0, silent=True)
            if loss or (host.closing and host.call in ready):
                ray.kill(self._hosts.pop(number).actor)
                if host.closing:
                    incoming.closed.append(number)
                elif loss:
                    incoming.losses[number] = loss
        return incoming

    def _accept(self, host: _Hired, report: NodeReport) -> NodeReport:
        host.reports += 1
        if not host.closing:
            host.call = None
            if report.rollouts:
                widths = [(host.slots[worker], len(host.charter.workers[worker])) for worker in report.filled]
                columns = [first + i for first, width in widths for i in range(width)]
                scatter(report.rollouts, self._arena.rollouts, columns)
        report.rollouts = None
        return report


def _reason(error: Exception) -> str:
    """Ray's text runs over many lines. An exception in it is on the last; otherwise the rest says why."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    raised = [line for line in lines if "Error: " in line and "Error: The actor" not in line]
    return (raised or lines)[-1][:400]
