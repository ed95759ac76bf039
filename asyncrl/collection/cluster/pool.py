"""The env workers of a cluster, as the supervisor sees them: where each one is, and where it goes after a loss."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle

from asyncrl.collection.cluster.handle import RayDriverHandle
from asyncrl.collection.cluster.messages import Incoming, Loss, Node, NodeAssignment, NodeCommands, NodeReport, Outgoing
from asyncrl.collection.cluster.sources import gather_code
from asyncrl.collection.cluster.spread import cpus_for, spread
from asyncrl.collection.ledger import Grant
from asyncrl.collection.local_pool import LocalPool
from asyncrl.collection.placement import Placement, place, share_envs
from asyncrl.collection.pool import EnvProbe, Pool
from asyncrl.config import Config
from asyncrl.context import Context
from asyncrl.errors import ConfigError, Fault, RunFailed
from asyncrl.process.child import Child
from asyncrl.process.supervised import ChildStatus, Supervised
from asyncrl.process.timing import GiveUp, RestartBudget, StillTimer

_HOMELESS = "waiting for a node"
#: The link cannot be woken, so it listens only briefly while a slot may be granted at any moment.
_BRIEF_S, _LONG_S = 0.004, 0.05
#: How long Ray's count of free CPUs may lag, and how long it may take to notice that a node is gone.
_SETTLE_S, _UNNOTICED_S = 1.5, 90.0
_STACKS_S = 3.0


def pool_for(context: Context) -> Pool:
    return ClusterPool(context) if context.config.cluster.address else LocalPool(context)


@dataclass
class _Worker:
    number: int
    envs: range
    child_status: ChildStatus
    host: _Host | None = None
    status: dict[str, Any] = field(default_factory=dict)
    grant: asyncio.Future[Grant] | None = None
    steps: int = 0
    earlier_restarts: int = 0


@dataclass
class _Host:
    charter: NodeAssignment
    config: Config
    mail: NodeCommands = field(default_factory=NodeCommands)
    worked: bool = False
    closing: bool = False
    stacks: list[dict[str, object]] | None = None


class ClusterPool(Pool):
    """The ledger stays here, so lag and fairness are as in a local run."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._link = RayDriverHandle(context, self._serve, self._tell)
        self._workers = [_Worker(0, range(1), ChildStatus("worker 0", "starting"))]
        self._hosts: dict[int, _Host] = {}
        self._numbers, self._outgoing = itertools.count(), Outgoing()
        self._nodes: list[Node] = []
        self._known: set[str] = set()
        self._budgets: dict[str, RestartBudget] = {}
        self._shunned_until: dict[str, float] = {}
        self._changed_at, self._per_cpu, self._cpus = -math.inf, 1, (1, 1)
        self._started, self._helpless = asyncio.Event(), StillTimer()

    @property
    def handles(self) -> list[Supervised]:
        return [self._link]

    def begin(self, tasks: asyncio.TaskGroup) -> None:
        tasks.create_task(self._link.keep())

    def place(self, sample: EnvProbe, tasks: asyncio.TaskGroup, *, gpu: bool) -> Placement:
        config, (cpus, nodes) = self.context.config, self._cpus
        placement = place(config, sample.timing, cpus, coroutine=sample.report.coroutine, nodes=nodes)
        self._per_cpu = max(placement.per_core, math.ceil(placement.workers / cpus))
        shares = enumerate(share_envs(config.env.count, placement.workers))
        self._workers = [_Worker(number, envs, ChildStatus(f"worker {number}", "starting")) for number, envs in shares]
        return placement

    async def started(self) -> None:
        await self._started.wait()

    def child_statuses(self) -> list[ChildStatus]:
        return [worker.child_status for worker in self._workers]

    def status(self) -> list[dict[str, Any]]:
        return [
            {
                "id": worker.number,
                "node": worker.host and worker.host.charter.node.name,
                "pid": worker.status.get("pid"),
                "state": worker.child_status.state,
                "restarts": worker.earlier_restarts + worker.status.get("restarts", 0),
                "memory_mb": worker.status.get("memory_mb"),
                "envs": len(worker.envs),
                "steps": worker.steps,
            }
            for worker in self._workers
        ]

    def replace_on_request(self, number: int) -> None:
        if host := self._workers[number].host:
            host.mail.replace.append(number)

    async def stacks_elsewhere(self) -> list[dict[str, object]]:
        hosts, give_up = [host for host in self._hosts.values() if not host.closing], time.monotonic() + _STACKS_S
        for host in hosts:
            host.stacks, host.mail.wants_stacks = None, True
        while any(host.stacks is None for host in hosts) and time.monotonic() < give_up:
            await asyncio.sleep(_LONG_S)
        mute = {"pid": None, "state": "silent", "phase": "", "where": "", "stack": "It did not answer."}
        return [e for h in hosts for e in h.stacks or [{"who": f"node {h.charter.node.name}", **mute}]]

    async def _serve(self, link: Child, nodes: list[Node]) -> None:
        """For as long as one link lasts. Its hosts end with it."""
        context, attached = self.context, False
        if not self._hosts and self.probe.value is None:
            self._code = await context.children.blocking(gather_code, context.recipe)
        for number in list(self._hosts):
            self._forget(number)
        self._nodes, self._outgoing = nodes, Outgoing()
        while True:
            if (plan := self.plan.value) and not attached:
                await link.call(link.service.attach, context.children.segment, plan.arena)
                attached = True
            if self.probe.value is None or attached:
                self._house()
            outgoing, self._outgoing = self._collect_mail(), Outgoing()
            brief = any(worker.grant for worker in self._workers)
            self._take(await link.call(link.service.exchange, outgoing, _BRIEF_S if brief else _LONG_S))

    def _house(self) -> None:
        """Give homes to the workers that have none, from a count of free CPUs that has had time to settle."""
        nodes, self._nodes, now = self._nodes, [], time.monotonic()
        homeless = [worker for worker in self._workers if worker.host is None]
        self._mind_deadline(len(homeless), now)
        if now - self._changed_at < _SETTLE_S or any(host.closing for host in self._hosts.values()):
            return
        nodes = [node for node in nodes if self._shunned_until.get(node.id, 0) <= now and node.free_cpus > 0]
        held = Counter(worker.host.charter.node.id for worker in self._workers if worker.host)
        if self.probe.value is None and nodes and not self._hosts:
            self._cpus = max(1, sum(int(node.free_cpus) for node in nodes)), len(nodes)
        shares = spread([worker.number for worker in homeless], nodes, held, self._per_cpu)
        for node, numbers in shares.items():
            self._hire(node, [self._workers[number] for number in numbers])
        joined = [node for node in nodes if node.id not in self._known]
        self._known |= {node.id for node in nodes}
        if self._started.is_set() and not homeless and spread([0], joined, {}, self._per_cpu):
            fullest = max(self._hosts.values(), key=lambda host: len(host.charter.workers))
            if len(fullest.charter.workers) > 1:
                message = (
                    f"Node {joined[0].name} has joined, and takes some workers of node {fullest.charter.node.name}."
                )
                self.context.events.emit("node", message)
                self._dismiss(fullest)

    @property
    def _needs_all(self) -> bool:
        """Training goes on with any worker, unless batches are made in step."""
        return self.plan.value is not None and self.plan.value.in_step

    def _mind_deadline(self, homeless: int, now: float) -> None:
        limit_s, before = self.context.config.cluster.wait_timeout_s, self._helpless.still_s
        stuck = homeless > 0 if self._needs_all else not any(worker.status for worker in self._workers)
        paused = self._started.is_set() and not self.slots.is_open
        if self._helpless.sample(now, (stuck and not paused) or None) >= limit_s and homeless:
            advice = "Add a node with free CPUs (`ray status` shows them), or raise cluster.wait_timeout_s."
            raise RunFailed(Fault("stall", f"found no node for its workers in {limit_s:g} s", advice=advice))
        if homeless and before < 2 * _SETTLE_S <= self._helpless.still_s:
            message = f"Waiting up to {limit_s:g} s for a node with free CPUs: {homeless} of the workers have none."
            self.context.events.emit("node", message)

    def _hire(self, node: Node, workers: list[_Worker]) -> None:
        context, sample, placement, plan = self.context, self.probe.value, self.placement.value, self.plan.value
        charter = NodeAssignment(
            next(self._numbers),
            node,
            cpus_for(len(workers), self._per_cpu),
            {worker.number: worker.envs for worker in workers},
            cloudpickle.dumps(context.model_config),
            context.config.cluster.node_timeout_s,
            context.recipe,
            context.seeds,
            self._code,
            (sample, placement, plan) if sample and placement and plan else None,
        )
        self._hosts[charter.number] = host = _Host(charter, context.config)
        self._outgoing.hire.append(charter)
        self._changed_at = time.monotonic()
        for worker in workers:
            worker.host, worker.child_status = host, ChildStatus(worker.child_status.name, "starting")
        if self._started.is_set():
            message = (
                f"Node {node.name} takes {len(workers)} of the workers, with {sum(len(w.envs) for w in workers)} envs."
            )
            context.events.emit("node", message, node=node.name, workers=list(charter.workers))

    def _dismiss(self, host: _Host) -> None:
        """Its workers find new homes only once it has closed their envs."""
        host.closing = True
        self._outgoing.dismiss.append(host.charter.number)

    def _forget(self, number: int) -> None:
        host, self._changed_at = self._hosts.pop(number), time.monotonic()
        for worker in (worker for worker in self._workers if worker.host is host):
            worker.earlier_restarts += worker.status.get("restarts", 0) + bool(worker.status and not host.closing)
            worker.host, worker.status, worker.child_status = None, {}, ChildStatus(worker.child_status.name, _HOMELESS)
            if worker.grant:
                worker.grant.cancel()
            worker.grant = None
            if host.charter.plan:
                self.slots.abandon(worker.number)

    def _collect_mail(self) -> Outgoing:
        for worker in self._workers:
            if worker.host and worker.grant and worker.grant.done():
                worker.host.mail.grants[worker.number], worker.grant = worker.grant.result(), None
        for number, host in self._hosts.items():
            if host.config is not self.context.config:
                host.config, host.mail.config = self.context.config, cloudpickle.dumps(self.context.model_config)
            if host.mail != NodeCommands() and not host.closing:
                self._outgoing.mail[number], host.mail = host.mail, NodeCommands()
        return self._outgoing

    def _take(self, incoming: Incoming) -> None:
        self._nodes = incoming.nodes or []
        for number, report in incoming.reports.items():
            self._tell(report)
            if not (host := self._hosts[number]).closing:
                self._follow(host, report)
        for number in incoming.closed:
            self._forget(number)
        for number, loss in incoming.losses.items():
            self._lose(self._hosts[number], loss)
        if self.plan.value and not self._started.is_set():
            awaited = [worker for worker in self._workers if worker.host or self._needs_all]
            if awaited and all(worker.grant for worker in awaited):
                self._started.set()

    def _tell(self, report: NodeReport) -> None:
        for name, data in report.outputs.items():
            self.context.children.outputs[name].add(data)
        for fault in report.warnings:
            self.context.events.warning(fault)
        for fault, restarted in report.faults:
            self.context.events.fault(fault, restarted=restarted)

    def _follow(self, host: _Host, report: NodeReport) -> None:
        host.stacks = host.stacks or report.stacks
        for status, child_status in zip(report.status, report.child_statuses, strict=True):
            worker = self._workers[status["id"]]
            worker.status, worker.child_status = status, child_status._replace(replacement=status["restarts"] > 0)
        for number in report.filled:
            self.slots.fill(number)
            self._workers[number].steps += len(self._workers[number].envs) * host.config.algo.rollout_steps
            host.worked = True
            self._link.budget.worked()
            self._budget(host.charter.node).worked()
        for number in report.abandoned:
            self.slots.abandon(number)
        for number in report.asking:
            self._workers[number].grant, host.worked = self.slots.acquire(number), True
        if report.fatal:
            self._give_up(host, report.fatal)
        elif report.sample:
            self.probe.settle(report.sample)
            self._dismiss(host)

    def _give_up(self, host: _Host, fault: Fault) -> None:
        """A newcomer that cannot run the env is only left out. Any other such fault ends the run, as it would here."""
        if host.worked or not self._started.is_set():
            detail = f"On node {fault.node}: {fault.detail}" if fault.kind == "config" else fault.detail
            raise RunFailed(replace(fault, detail=detail))
        self.context.events.fault(replace(fault, outcome="That node will not be used again."))
        self._shunned_until[host.charter.node.id] = math.inf
        self._dismiss(host)

    def _lose(self, host: _Host, loss: Loss) -> None:
        node, unusable = host.charter.node, loss.unusable
        if unusable and not self._started.is_set():
            raise ConfigError(f"Node {node.name} cannot host workers: {loss.reason}\nInstall the same packages there.")
        self._forget(host.charter.number)
        advice = "If such silences are normal, raise cluster.node_timeout_s." if loss.silent else ""
        fault = Fault("crash", "was lost", loss.reason, f"node {node.name}", advice=advice)
        verdict = self._budget(node).record(now := time.monotonic(), fault)
        if isinstance(verdict, GiveUp) and (
            not self._started.is_set() or self.context.config.workers.max_restarts == 0
        ):
            raise RunFailed(verdict.conclude(fault, fault.who))
        # An actor that never answered may have been put on a node whose loss is already reported.
        if loss.answered or node.id not in self._shunned_until:
            meanwhile = "waits for them" if self._needs_all else "goes on with any others"
            outcome = f"Its workers move to nodes with room. Meanwhile training {meanwhile}."
            self.context.events.fault(replace(fault, outcome=outcome), restarted=True)
        pause_s = _UNNOTICED_S if loss.silent or not loss.answered else 0.0
        self._shunned_until[node.id] = math.inf if unusable or isinstance(verdict, GiveUp) else now + pause_s

    def _budget(self, node: Node) -> RestartBudget:
        rules = self.context.config.workers
        return self._budgets.setdefault(
            node.id, RestartBudget(rules.max_restarts or 10, rules.restart_window_s, 0, "workers")
        )
