"""The inference server, as the supervisor sees it."""

from __future__ import annotations

from asyncrl.process.child import Child
from asyncrl.run.pool import Pool
from asyncrl.run.seat import Seat

_INFERENCE_STREAMS = 3


class InferenceSeat(Seat):
    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.context, "the inference server", "asyncrl.inference.service:InferenceServer")
        self._pool = pool

    async def work(self, child: Child) -> None:
        context = self.context
        orders = await child.during(self._pool.orders.get())
        spaces = (await self._pool.sample.get()).report.spaces
        seeds = context.seeds.at(_INFERENCE_STREAMS, self.incarnation)
        self.state, steps = "serving", self._steps()
        try:
            await child.call("serve", context.model_config, spaces, context.nursery.segment, orders.arena, seeds)
        finally:
            if self._steps() > steps:
                self.budget.worked()

    def _steps(self) -> int:
        return sum(worker["steps"] for worker in self._pool.status())
