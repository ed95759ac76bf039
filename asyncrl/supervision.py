"""Keeping a child alive under a run's settings."""

import math
import time
from dataclasses import replace
from typing import Any

from asyncrl.context import Context
from asyncrl.errors import Fault, Phase, RunFailed
from asyncrl.process.supervised import Supervised
from asyncrl.process.timing import Deadline, GiveUp, ModelRestarts

_LEAST_BOOT_S = 120.0


class RunProcess[S = Any](Supervised[S]):
    """A child whose deadlines come from the settings, and whose faults become events."""

    def __init__(self, context: Context, name: str, service: str) -> None:
        super().__init__(context.children, name, service, context.events.warning)
        self.context = context

    def deadline(self, phase: Phase) -> Deadline:
        config = self.context.config
        if phase == Phase.BOOT:  # our own imports, which a short deadline for the env is not meant to cut
            return Deadline(max(config.workers.start_timeout_s, _LEAST_BOOT_S), "workers.start_timeout_s")
        return Deadline(config.learner.timeout_s, "learner.timeout_s")

    def explain(self, fault: Fault) -> Fault:
        """Add what this handle knows to the fault that ends the run."""
        return fault

    @staticmethod
    def refuse_hopeless(fault: Fault) -> None:
        """End the run on a fault that any replacement would meet again."""
        if fault.kind == "config":
            raise RunFailed(fault)
        if fault.kind == "exception" and fault.phase in (Phase.MODEL, Phase.POLICY, Phase.UPDATE, Phase.SAVE):
            raise RunFailed(model_error(fault))


class ModelProcess[S](RunProcess[S]):
    """A child that holds no env, such as the learner. It is replaced up to `learner.max_restarts` times."""

    def __init__(self, context: Context, name: str, service: str) -> None:
        super().__init__(context, name, service)
        self.budget = ModelRestarts(context.config.learner.max_restarts, math.inf, 1.0, "learner")

    def judge(self, fault: Fault) -> float:
        self.refuse_hopeless(fault)
        self.budget.most = self.context.config.learner.max_restarts
        verdict = self.budget.record(time.monotonic(), fault)
        if isinstance(verdict, GiveUp):
            raise RunFailed(self.explain(verdict.conclude(fault, self.name)))
        self.restarts += 1
        self.context.events.fault(replace(fault, outcome="It is being replaced."), restarted=True)
        return verdict.after_s


def model_error(fault: Fault) -> Fault:
    out_of_memory = "out of memory" in fault.detail.lower() or "MemoryError" in fault.detail
    advice = "Lower algo.minibatch_size, algo.rollout_steps or env.count." if out_of_memory else ""
    return replace(fault, outcome="The run ended, because a restart would meet the same error.", advice=advice)
