"""The inference server, as the supervisor sees it."""

from typing import TYPE_CHECKING

from asyncrl.collection.pool import Pool
from asyncrl.process.child import Child
from asyncrl.supervision import ModelProcess

if TYPE_CHECKING:
    from asyncrl.collection.inference.service import InferenceServer

_INFERENCE_STREAMS = 3


class InferenceHandle(ModelProcess["InferenceServer"]):
    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.context, "the inference server", "asyncrl.collection.inference.service:InferenceServer")
        self._pool = pool

    async def work(self, child: Child[InferenceServer]) -> None:
        context = self.context
        plan = await child.during(self._pool.plan.get())
        spaces = (await self._pool.probe.get()).spaces
        seeds = context.seeds.at(_INFERENCE_STREAMS, self.incarnation)
        self.state, steps = "serving", self._steps()
        try:
            await child.call(
                child.service.serve, context.model_config, spaces, context.children.segment, plan.arena, seeds
            )
        finally:
            if self._steps() > steps:
                self.budget.worked()
                self.budget.renew()

    def _steps(self) -> int:
        return sum(worker["steps"] for worker in self._pool.status())
