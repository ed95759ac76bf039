"""`asyncrl check` under supervision, and the settings that follow from its findings."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from asyncrl.collection.placement import place, with_env_count
from asyncrl.config import Config
from asyncrl.context import Context, SetOnce
from asyncrl.envs.supervised import EnvProcess
from asyncrl.errors import Fault, RunFailed
from asyncrl.evaluation.check.messages import Findings
from asyncrl.evaluation.standalone import serve_alone
from asyncrl.process.child import Child
from asyncrl.telemetry.effort import recommend
from asyncrl.telemetry.events import Event

if TYPE_CHECKING:
    from asyncrl.evaluation.check.service import Checker

SECONDS = 10.0
_LEAK_MB = 20
#: A suggested deadline is this many times the slowest call that was seen.
_MARGIN = 20


class _CheckerHandle(EnvProcess["Checker"]):
    def __init__(self, context: Context, steps: int) -> None:
        super().__init__(context, "the env's process", "asyncrl.evaluation.check.service:Checker")
        self._steps = steps
        self.findings: SetOnce[Findings] = SetOnce()

    async def work(self, child: Child[Checker]) -> None:
        findings = await child.call(child.service.examine, self.context.recipe, self._steps, SECONDS)
        if shares_processes(self.context.config):
            await child.call(child.service.refuse_one_object)
        await child.call(child.service.close)
        self.findings.settle(findings)
        await asyncio.Future()

    def judge(self, fault: Fault) -> float:
        """The first fault is the finding, so nothing is restarted."""
        advice = f"{fault.advice} To use breakpoint() in the env, add --in-process."
        raise RunFailed(replace(self.store_fault(fault), advice=advice.strip()))


def shares_processes(config: Config) -> bool:
    """Whether a worker may have to hold several envs."""
    envs = with_env_count(config).env.count
    return envs > 1 and config.workers.count != envs


async def check(context: Context, steps: int, listener: Callable[[Event], None]) -> Findings:
    context.events.listeners.append(listener)
    handle = _CheckerHandle(context, steps)
    return await serve_alone([handle], handle.findings.get())


def suggest_settings(config: Config, findings: Findings, cores: int) -> dict[str, Any]:
    config = with_env_count(config)
    placement = place(config, findings.timing, cores, coroutine=findings.coroutine)
    settings: dict[str, Any] = {
        "env.count": config.env.count,
        "workers.count": placement.workers,
        "workers.inference": "central" if placement.central else "local",
        "workers.step_timeout_s": max(10, math.ceil(_MARGIN * findings.slowest_step_s)),
        "workers.reset_timeout_s": max(30, math.ceil(_MARGIN * max(findings.slowest_reset_s, findings.start_s))),
    }
    if findings.memory_growth_mb > _LEAK_MB:
        envs_each = math.ceil(config.env.count / placement.workers)
        settings["workers.max_memory_mb"] = math.ceil(500 + 2 * envs_each * findings.memory_mb)
    if findings.agents is None:
        timing, at_once = findings.timing, config.env.count if findings.coroutine else placement.workers
        interval_s = max(timing.wall_s / at_once, timing.cpu_s / cores)
        name = config.algo.name if config.algo.model_fields_set else None  # its other keys may fit no other
        settings |= recommend(interval_s, bounded_actions=findings.bounded_actions, name=name)
    return settings


def notes(findings: Findings) -> list[str]:
    """What is no fault, but is worth a look."""
    found = [f"{name} leaves the bounds of its space; training accepts that." for name in findings.outside_bounds]
    if not findings.episodes and not findings.has_time_limit:
        # A limit is not among the suggested settings: it would change the task of an env whose episodes are just long.
        found.append(
            f"No episode ended in {findings.steps:,} steps. If none ever does, set env.max_episode_steps, as returns "
            "are reported only for those that end."
        )
    if findings.constant_reward == 0:
        found.append("Every reward was 0, so learning starts only once exploration finds another.")
    if findings.memory_growth_mb > _LEAK_MB:
        found.append(f"Memory grew by {findings.memory_growth_mb:.0f} MB in {findings.steps:,} steps: a leak?")
    return found
