"""From nothing to a run that is ready to collect: spaces, then placement, then the model, then shared memory."""

import asyncio
from typing import Any

import cloudpickle

from asyncrl.agents.roster import has_agents
from asyncrl.collection.ledger import Ledger
from asyncrl.collection.lineup import Lineup
from asyncrl.collection.placement import share_envs
from asyncrl.collection.pool import CollectionPlan, Pool
from asyncrl.collection.slots import Slots
from asyncrl.context import Context
from asyncrl.envs.actions import all_bounded
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ConfigError
from asyncrl.learner.handle import LearnerHandle
from asyncrl.process import system
from asyncrl.rollout.arena import ArenaPlan

_LARGE_OBSERVATION = 1000


class Startup:
    def __init__(self, context: Context, pool: Pool, learner: LearnerHandle) -> None:
        self._context, self._pool, self._learner = context, pool, learner
        self.chosen: dict[str, Any] = {}
        self.summary: dict[str, Any] = {}
        self.bounded_actions: bool | None = None

    async def run(self, tasks: asyncio.TaskGroup) -> Slots:
        context, pool, learner = self._context, self._pool, self._learner
        tasks.create_task(learner.supervise())
        pool.begin(tasks)

        probe = await pool.probe.get()
        spaces = Spaces(probe.spaces)
        self.bounded_actions = None if has_agents(probe.spaces) else all_bounded(spaces)
        # Only a model for large observations can gain from a GPU, so only then is the learner's choice waited for.
        large = sum(leaf.size for leaf in spaces.observation.leaves) >= _LARGE_OBSERVATION
        gpu = large and (await learner.prepared.get()).device != "cpu"
        pool.placement.settle(placement := pool.place(probe, gpu=gpu))

        prepared = await learner.prepared.get()
        machine = {
            "workers.count": placement.workers,
            "workers.inference": "central" if placement.central else "local",
            "learner.device": prepared.device,
        }
        self.chosen = {key: value for key, value in machine.items() if context.config.is_auto(key)}
        context.config = config = context.config.filled(machine).updated(prepared.settings)

        lineup = None
        if has_agents(probe.spaces):
            lineup = cloudpickle.dumps(await context.children.blocking(Lineup.read, probe.spaces, config))
        lag, envs = config.algo.max_policy_lag, config.env.count
        lockstep = config.deterministic or lag == 0
        widths = [len(share) * prepared.shapes.streams for share in share_envs(envs, placement.workers)]
        ledger = Ledger(widths, lag, lockstep=lockstep)
        arena = ArenaPlan(prepared.shapes, config.algo.rollout_steps, ledger.columns, envs, lag + 3)
        _check_memory(arena)
        context.children.segment.resize(arena.size)
        pool.slots = Slots(ledger, lockstep=lockstep)
        pool.adopt(CollectionPlan(arena, cloudpickle.dumps(context.model_config), lockstep, lineup))
        self.summary = {**machine, "env.count": envs, "reason": placement.reason, "model": prepared.model}
        self.summary["parameters"] = prepared.parameters
        if prepared.agents:
            self.summary["agents"] = prepared.agents
        await learner.ready.wait()
        await pool.started()
        return pool.slots


def _check_memory(arena: ArenaPlan) -> None:
    if arena.size > (limit := system.memory_limit()):
        raise ConfigError(
            f"The rollout buffers need {arena.size / 2**30:,.1f} GB, and there is {limit / 2**30:,.1f} GB of memory. "
            f"Lower env.count ({arena.envs}) or algo.rollout_steps ({arena.steps})."
        )
