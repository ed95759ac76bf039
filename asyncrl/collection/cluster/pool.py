"""The env workers of a cluster, as the supervisor sees them: where each one is, and where it goes after a loss."""

import asyncio
import itertools
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import cloudpickle

from asyncrl.collection.cluster.handle import RayDriverHandle
from asyncrl.collection.cluster.messages import Incoming, Loss, Node, NodeAssignment, NodeCommands, NodeReport, Outgoing
from asyncrl.collection.cluster.scheduling import Scheduler, cpus_for, spread
from asyncrl.collection.cluster.sources import gather_code
from asyncrl.collection.ledger import Slot
from asyncrl.collection.local_pool import LocalPool
from asyncrl.collection.placement import Placement, place, share_envs
from asyncrl.collection.pool import Pool
from asyncrl.config import Config
from asyncrl.context import Context
from asyncrl.envs.health import Outage
from asyncrl.envs.messages import Answers, EnvCall, EnvProbe
from asyncrl.errors import ConfigError, Fault, RunFailed
from asyncrl.process.child import Child
from asyncrl.process.supervised import ChildStatus, Supervised
from asyncrl.telemetry.status import Stack, WorkerStatus

if TYPE_CHECKING:
    from asyncrl.collection.cluster.ray_driver import RayDriver

_NO_NODE = "waiting for a node"
#: The Ray driver cannot be woken, so it listens only briefly while a slot may be granted at any moment.
_BRIEF_S, _LONG_S = 0.004, 0.05
_STACKS_S = 3.0


def pool_for(context: Context) -> Pool:
    return ClusterPool(context) if context.config.cluster.address else LocalPool(context)


@dataclass
class _Worker:
    number: int
    envs: range
    agent: _Agent | None = None
    #: As its node last reported them.
    status: WorkerStatus | None = None
    child_status: ChildStatus | None = None
    #: A slot that it has asked for, until that is sent to its node.
    slot: asyncio.Future[Slot] | None = None
    steps: int = 0
    earlier_restarts: int = 0

    def now(self) -> ChildStatus:
        return self.child_status or ChildStatus(f"worker {self.number}", "starting" if self.agent else _NO_NODE)


@dataclass
class _Agent:
    assignment: NodeAssignment
    config: Config
    remembered: dict[tuple[str, str], EnvCall]
    commands: NodeCommands = field(default_factory=NodeCommands)
    worked: bool = False
    closing: bool = False
    stacks: list[Stack] | None = None
    outage: Outage | None = None
    answers: Answers | None = None


class ClusterPool(Pool):
    """The ledger stays here, so lag and fairness are as in a local run."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._driver = RayDriverHandle(context, self._serve, self._pass_on)
        self._scheduler = Scheduler()
        self._workers = {0: _Worker(0, range(1))}
        self._agents: dict[int, _Agent] = {}
        self._numbers, self._outgoing = itertools.count(), Outgoing()
        self._nodes: list[Node] = []
        #: What the cluster offered at the start.
        self._cpus, self._node_count = 1, 1
        self._started = asyncio.Event()

    @property
    def handles(self) -> list[Supervised]:
        return [self._driver]

    def begin(self, tasks: asyncio.TaskGroup) -> None:
        tasks.create_task(self._driver.supervise())

    def place(self, probe: EnvProbe, *, gpu: bool) -> Placement:
        config = self.context.config
        placement = place(config, probe.timing, self._cpus, coroutine=probe.coroutine, nodes=self._node_count)
        self._scheduler.per_cpu = placement.per_core
        self._workers = {}
        for number, envs in enumerate(share_envs(config.env.count, placement.workers)):
            self._add_worker(number, envs)
        return placement

    async def started(self) -> None:
        await self._started.wait()

    def child_statuses(self) -> list[ChildStatus]:
        return [worker.now() for worker in self._workers.values()]

    def status(self) -> list[WorkerStatus]:
        return [
            {
                "id": worker.number,
                "node": worker.agent.assignment.node.name if worker.agent else None,
                "pid": worker.status["pid"] if worker.status else None,
                "state": worker.now().state,
                "restarts": worker.earlier_restarts + (worker.status["restarts"] if worker.status else 0),
                "memory_mb": worker.status["memory_mb"] if worker.status else None,
                "envs": len(worker.envs),
                "steps": worker.steps,
                "share": 0,
            }
            for worker in self._workers.values()
        ]

    def outage(self) -> Outage | None:
        if not (outages := [agent.outage for agent in self._agents.values() if agent.outage]):
            return None
        without_node = sum(len(worker.envs) for worker in self._workers.values() if worker.agent is None)
        down = without_node + sum(outage.envs_down for outage in outages)
        return replace(max(outages, key=lambda outage: outage.since_s), envs_down=down)

    def replace_on_request(self, number: int) -> None:
        if agent := self._workers[number].agent:
            agent.commands.replace.append(number)

    async def stacks_elsewhere(self) -> list[Stack]:
        agents = [agent for agent in self._agents.values() if not agent.closing]
        give_up = time.monotonic() + _STACKS_S
        for agent in agents:
            agent.stacks, agent.commands.wants_stacks = None, True
        while any(agent.stacks is None for agent in agents) and time.monotonic() < give_up:
            await asyncio.sleep(_LONG_S)
        return [stack for agent in agents for stack in agent.stacks or [_silent(agent.assignment.node)]]

    async def ask(self, call: EnvCall, envs: set[int]) -> Answers:
        agents = {n: agent for n, agent in self._agents.items() if not agent.closing}
        for agent in agents.values():
            agent.answers, agent.commands.call = None, (call, envs)
        while any(agent.answers is None and n in self._agents and not agent.closing for n, agent in agents.items()):
            await asyncio.sleep(_BRIEF_S)
        # An env that has no node is down, and gets a remembered call when it is built.
        answers: Answers = {index: None for worker in self._workers_of(None) for index in worker.envs if index in envs}
        return answers | {index: answer for agent in agents.values() for index, answer in (agent.answers or {}).items()}

    async def _serve(self, driver: Child[RayDriver], nodes: list[Node]) -> None:
        """For as long as one Ray driver lasts. Its agents end with it."""
        context, attached = self.context, False
        if not self._agents and self.probe.value is None:
            self._code = await context.children.blocking(gather_code, context.recipe)
        for number in list(self._agents):
            self._forget(number)
        self._nodes, self._outgoing = nodes, Outgoing()
        while True:
            if (plan := self.plan.value) and not attached:
                await driver.call(driver.service.attach, context.children.segment, plan.arena)
                attached = True
            if self.probe.value is None or attached:
                self._schedule()
            outgoing, self._outgoing = self._collect_commands(), Outgoing()
            brief = any(worker.slot for worker in self._workers.values())
            self._receive(await driver.call(driver.service.exchange, outgoing, _BRIEF_S if brief else _LONG_S))

    def _add_worker(self, number: int, envs: range) -> _Worker:
        self._workers[number] = worker = _Worker(number, envs)
        self._scheduler.per_cpu = max(self._scheduler.per_cpu, math.ceil(len(self._workers) / self._cpus))
        return worker

    def _workers_of(self, agent: _Agent | None) -> list[_Worker]:
        return [worker for worker in self._workers.values() if worker.agent is agent]

    def _schedule(self) -> None:
        """Find nodes for the workers that have none, and work for a node that has joined."""
        unplaced, now = self._workers_of(None), time.monotonic()
        nodes, self._nodes = self._scheduler.usable(self._nodes, now), []
        self._check_wait(len(unplaced), now)
        if not nodes or any(agent.closing for agent in self._agents.values()):
            return
        if self.probe.value is None and not self._agents:
            self._cpus, self._node_count = max(1, sum(int(node.free_cpus) for node in nodes)), len(nodes)
        held = Counter(worker.agent.assignment.node.id for worker in self._workers.values() if worker.agent)
        shares = spread([worker.number for worker in unplaced], nodes, held, self._scheduler.per_cpu)
        for node, numbers in shares.items():
            self._start_agent(node, [self._workers[number] for number in numbers])
        if (newcomer := self._scheduler.newcomer(nodes)) and self._started.is_set() and not unplaced:
            fullest = max(self._agents.values(), key=lambda agent: len(self._workers_of(agent)))
            if len(self._workers_of(fullest)) > 1:
                name = fullest.assignment.node.name
                self.context.events.emit(
                    "node", f"Node {newcomer.name} has joined, and takes some workers of node {name}."
                )
                self._dismiss(fullest)

    @property
    def _needs_all(self) -> bool:
        """Training goes on with any worker, unless batches are made in lockstep."""
        return self.plan.value is not None and self.plan.value.lockstep

    def _check_wait(self, unplaced: int, now: float) -> None:
        limit_s = self.context.config.cluster.wait_timeout_s
        stuck = unplaced > 0 if self._needs_all else not any(worker.status for worker in self._workers.values())
        paused = self._started.is_set() and not self.slots.is_open
        waited_s, say_so = self._scheduler.waited(now, stuck=stuck and not paused)
        if unplaced and waited_s >= limit_s:
            advice = "Add a node with free CPUs (`ray status` shows them), or raise cluster.wait_timeout_s."
            raise RunFailed(Fault("stall", f"found no node for its workers in {limit_s:g} s", advice=advice))
        if unplaced and say_so:
            message = f"Waiting up to {limit_s:g} s for a node with free CPUs: {unplaced} of the workers have none."
            self.context.events.emit("node", message)

    def _start_agent(self, node: Node, workers: list[_Worker]) -> None:
        context, probe, placement, plan = self.context, self.probe.value, self.placement.value, self.plan.value
        assignment = NodeAssignment(
            next(self._numbers),
            node,
            cpus_for(len(workers), self._scheduler.per_cpu),
            {worker.number: worker.envs for worker in workers},
            cloudpickle.dumps(context.model_config),
            context.config.cluster.node_timeout_s,
            context.recipe,
            context.seeds,
            self._code,
            (probe, placement, plan) if probe and placement and plan else None,
            list(self.remembered.values()),
        )
        self._agents[assignment.number] = agent = _Agent(assignment, context.config, self.remembered)
        self._outgoing.start.append(assignment)
        self._scheduler.changed(time.monotonic())
        for worker in workers:
            worker.agent = agent
        if self._started.is_set():
            envs = sum(len(worker.envs) for worker in workers)
            message = f"Node {node.name} takes {len(workers)} of the workers, with {envs} envs."
            context.events.emit("node", message, node=node.name, workers=list(assignment.workers))

    def _dismiss(self, agent: _Agent) -> None:
        """Its workers go to other nodes only once it has closed their envs."""
        agent.closing = True
        self._outgoing.dismiss.append(agent.assignment.number)

    def _forget(self, number: int) -> None:
        agent = self._agents.pop(number)
        self._scheduler.changed(time.monotonic())
        for worker in self._workers_of(agent):
            if worker.status:
                worker.earlier_restarts += worker.status["restarts"] + (not agent.closing)
            if worker.slot:
                worker.slot.cancel()
            worker.agent = worker.status = worker.child_status = worker.slot = None
            if agent.assignment.plan:
                self.slots.give_back(worker.number, 0)

    def _collect_commands(self) -> Outgoing:
        for worker in self._workers.values():
            if worker.agent and worker.slot and worker.slot.done():
                worker.agent.commands.slots[worker.number], worker.slot = worker.slot.result(), None
        for number, agent in self._agents.items():
            if agent.config is not self.context.config:
                agent.config = self.context.config
                agent.commands.config = cloudpickle.dumps(self.context.model_config)
            if agent.remembered is not self.remembered:
                agent.remembered, agent.commands.remembered = self.remembered, list(self.remembered.values())
            if agent.commands != NodeCommands() and not agent.closing:
                self._outgoing.commands[number], agent.commands = agent.commands, NodeCommands()
        return self._outgoing

    def _receive(self, incoming: Incoming) -> None:
        self._nodes = incoming.nodes or []
        for number, report in incoming.reports.items():
            self._pass_on(report)
            if not (agent := self._agents[number]).closing:
                self._follow(agent, report)
        for number in incoming.closed:
            self._forget(number)
        for number, loss in incoming.losses.items():
            self._lose(self._agents[number], loss)
        if self.plan.value and not self._started.is_set():
            awaited = [worker for worker in self._workers.values() if worker.agent or self._needs_all]
            if awaited and all(worker.slot for worker in awaited):
                self._started.set()

    def _pass_on(self, report: NodeReport) -> None:
        """What a node's workers printed and reported goes where a local worker's would."""
        events = self.context.events
        for name, data in report.outputs.items():
            self.context.children.outputs[name].add(data)
        self.note_info_names(report.info_names)
        for fault in report.warnings:
            events.warning(fault)
        for fault, flags in report.faults:
            events.fault(self.context.store_fault(fault), **flags)
        for name, message in report.messages:
            events.emit(name, message)

    def _follow(self, agent: _Agent, report: NodeReport) -> None:
        agent.stacks = agent.stacks or report.stacks
        agent.answers = agent.answers if report.answers is None else report.answers
        agent.outage = report.outage if report.workers else agent.outage
        for envs, status, child_status in report.workers:
            # A node that splits a worker makes new ones.
            worker = self._workers.get(status["id"]) or self._add_worker(status["id"], envs)
            worker.agent, worker.envs, worker.status = agent, envs, status
            worker.child_status = child_status._replace(replacement=status["restarts"] > 0)
        for number, filled in report.filled.items():
            self.slots.give_back(number, filled)
            self._workers[number].steps += filled * agent.config.algo.rollout_steps
            self._driver.budget.worked()
            self._scheduler.worked(agent.assignment.node)
        for number, width in report.asking.items():
            self._workers[number].slot, agent.worked = self.slots.acquire(number, width), True
        if report.fatal:
            self._give_up(agent, self.context.store_fault(report.fatal))
        elif report.probe:
            self.probe.settle(report.probe)
            self._dismiss(agent)

    def _give_up(self, agent: _Agent, fault: Fault) -> None:
        """A newcomer that cannot run the env is only left out. Any other such fault ends the run, as it would here."""
        if agent.worked or not self._started.is_set():
            detail = f"On node {fault.node}: {fault.detail}" if fault.kind == "config" else fault.detail
            raise RunFailed(replace(fault, detail=detail))
        self.context.events.fault(replace(fault, outcome="That node will not be used again."))
        self._scheduler.avoid(agent.assignment.node)
        self._dismiss(agent)

    def _lose(self, agent: _Agent, loss: Loss) -> None:
        node, rules = agent.assignment.node, self.context.config.workers
        if loss.unusable and not self._started.is_set():
            raise ConfigError(f"Node {node.name} cannot host workers: {loss.reason}\nInstall the same packages there.")
        cut = sum(worker.now().envs_alive for worker in self._workers_of(agent))
        self._forget(agent.assignment.number)
        advice = "If such silences are normal, raise cluster.node_timeout_s." if loss.silent else ""
        fault = Fault("crash", "was lost", loss.reason, f"node {node.name}", advice=advice, episodes_cut=cut)
        is_news = self._scheduler.is_news(node, loss)
        verdict = self._scheduler.lost(node, loss, fault, time.monotonic(), rules.max_restarts, rules.restart_window_s)
        if verdict and (not self._started.is_set() or rules.max_restarts == 0):
            raise RunFailed(verdict.conclude(fault, fault.who))
        if is_news:
            meanwhile = "waits for them" if self._needs_all else "goes on with any others"
            outcome = f"Its workers move to nodes with room. Meanwhile training {meanwhile}."
            self.context.events.fault(replace(fault, outcome=outcome), restarted=True)


def _silent(node: Node) -> Stack:
    stack = "It did not answer."
    return {"who": f"node {node.name}", "pid": None, "state": "silent", "phase": "", "where": "", "stack": stack}
