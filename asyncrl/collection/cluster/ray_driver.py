"""The child that is the run's Ray driver.

In a process of its own, Ray takes nobody's signal handlers or connection, cannot block or end the supervisor, and
ends the agents when this process is killed.
"""

import select
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from asyncrl.collection.cluster.messages import Incoming, Loss, Node, NodeAssignment, NodeCommands, NodeReport, Outgoing
from asyncrl.collection.cluster.node import NodeAgent
from asyncrl.collection.cluster.variables import FOR_ACTORS
from asyncrl.errors import Phase
from asyncrl.process.heartbeat import Heartbeat
from asyncrl.process.serve import Service
from asyncrl.process.system import Segment
from asyncrl.process.timing import StillTimer
from asyncrl.rollout.arena import ArenaPlan

_LOOK_S = 1.0
_LEAST_START_S = 120.0
_CLOSE_S = 15.0


@dataclass
class _Agent:
    assignment: NodeAssignment
    actor: Any
    call: Any = None
    reports: int = 0
    closing: bool = False
    silence: StillTimer = field(default_factory=StillTimer)
    slots: dict[int, Sequence[int]] = field(default_factory=dict)
    versions: set[int] = field(default_factory=set)
    #: The version that it has of each of self-play's boards.
    snapshots: dict[int, int] = field(default_factory=dict)


class RayDriver(Service):
    def __init__(self, heartbeat: Heartbeat) -> None:
        super().__init__(heartbeat)
        self._agents: dict[int, _Agent] = {}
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
        """Rollouts go straight into their slots. Once a agent is lost or dismissed, nothing of its is written."""
        self.heartbeat.enter(Phase.CLUSTER)
        for number in outgoing.dismiss:
            self._dismiss(self._agents[number])
        for assignment in outgoing.start:
            here = NodeAffinitySchedulingStrategy(assignment.node.id, soft=False)
            options = {
                "num_cpus": assignment.cpus,
                "scheduling_strategy": here,
                "runtime_env": {"env_vars": FOR_ACTORS},
            }
            actor: Any = ray.remote(NodeAgent).options(**options).remote(assignment)
            self._agents[assignment.number] = _Agent(assignment, actor)
        for number, agent in self._agents.items():
            if agent.call is None or number in outgoing.commands:
                self._post(agent, outgoing.commands.get(number, NodeCommands()))
        incoming = self._listen(wait_s)
        if time.monotonic() - self._looked_at > _LOOK_S:
            incoming.nodes = self._nodes()
        return incoming

    def idle(self, channel: socket.socket) -> None:
        """A supervisor that is suspended is not gone, so its agents are told to stay."""
        while not select.select([channel], [], [], _LOOK_S / 2)[0]:
            for agent in self._agents.values():
                agent.actor.tell.remote(NodeCommands(), {})

    def close_agents(self) -> list[NodeReport]:
        for agent in self._agents.values():
            self._dismiss(agent)
        reports: list[NodeReport] = []
        while self._agents:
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

    def _dismiss(self, agent: _Agent) -> None:
        if not agent.closing:
            agent.closing, agent.call, agent.silence = True, agent.actor.close.remote(), StillTimer()

    def _post(self, agent: _Agent, commands: NodeCommands) -> None:
        """Weights go with the first slot that needs them, so a node that has stalled is sent none."""
        agent.slots |= {worker: slot.columns for worker, slot in commands.slots.items()}
        wanted = {slot.version or self._arena.weights.latest for slot in commands.slots.values()}
        weights = dict(self._stored(0, version) for version in sorted(wanted - agent.versions))
        agent.versions = {*sorted({*agent.versions, *(version for _, version in weights)})[-2:]}
        for board, snapshot in enumerate(self._arena.pool if commands.slots else [], 1):
            if (version := snapshot.latest) != agent.snapshots.get(board, 0):
                agent.snapshots[board] = version
                weights.update([self._stored(board, version)])
        # A call costs Ray about a millisecond of CPU, so commands go with the request for the next report if they can.
        if agent.call is None:
            agent.call = agent.actor.report.remote(commands, weights)
        else:
            agent.actor.tell.remote(commands, weights)

    def _stored(self, board: int, version: int) -> tuple[tuple[int, int], Any]:
        """A copy for one node alone. Ray might fetch a shared one from another node, and wait if that has frozen."""
        copy: dict[str, Any] = {}
        source = self._arena.boards[board]
        version = source.read(lambda found: copy.update({k: v.copy() for k, v in found.items()}), version)
        return (board, version), ray.put(copy)

    def _listen(self, wait_s: float) -> Incoming:
        incoming, calls = Incoming(), [agent.call for agent in self._agents.values()]
        if not calls:
            time.sleep(wait_s)
            return incoming
        if ready := ray.wait(calls, timeout=wait_s)[0]:
            ready = ray.wait(calls, num_returns=len(calls), timeout=0)[0]
        for number, agent in list(self._agents.items()):
            timeout_s = agent.assignment.timeout_s
            limit_s = _CLOSE_S if agent.closing else timeout_s if agent.reports else max(timeout_s, _LEAST_START_S)
            loss = None
            if agent.call in ready:
                try:
                    incoming.reports[number] = self._accept(agent, ray.get(agent.call))
                except ray.exceptions.RayError as error:
                    loss = Loss(_reason(error), agent.reports > 0, unusable=getattr(error, "actor_init_failed", False))
            elif agent.silence.sample(time.monotonic(), agent.reports) >= limit_s:
                loss = Loss(f"it has not answered for {limit_s:g} s", agent.reports > 0, silent=True)
            if loss or (agent.closing and agent.call in ready):
                ray.kill(self._agents.pop(number).actor)
                if agent.closing:
                    incoming.closed.append(number)
                elif loss:
                    incoming.losses[number] = loss
        return incoming

    def _accept(self, agent: _Agent, report: NodeReport) -> NodeReport:
        agent.reports += 1
        if not agent.closing:
            agent.call = None
            if report.rollouts:
                columns = [column for worker, count in report.filled.items() for column in agent.slots[worker][:count]]
                self._arena.unpack(report.rollouts, columns)
        report.rollouts = None
        return report


def _reason(error: Exception) -> str:
    """Ray's text runs over many lines. An exception in it is on the last; otherwise the rest says why."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    raised = [line for line in lines if "Error: " in line and "Error: The actor" not in line]
    return (raised or lines)[-1][:400]
