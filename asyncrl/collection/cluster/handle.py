"""The run's Ray driver, as the supervisor sees it."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from asyncrl.collection.cluster.messages import Node, NodeReport
from asyncrl.context import Context
from asyncrl.errors import ConfigError, Fault, Phase
from asyncrl.process.child import Child, ChildFault
from asyncrl.process.timing import Deadline
from asyncrl.supervision import ModelProcess

if TYPE_CHECKING:
    from asyncrl.collection.cluster.ray_driver import RayDriver


class RayDriverHandle(ModelProcess["RayDriver"]):
    def __init__(
        self,
        context: Context,
        serve: Callable[[Child[RayDriver], list[Node]], Awaitable[None]],
        tell: Callable[[NodeReport], None],
    ) -> None:
        super().__init__(context, "the Ray driver", "asyncrl.collection.cluster.ray_driver:RayDriver")
        self._serve, self._tell, self._connected = serve, tell, False

    def deadline(self, phase: Phase) -> Deadline:
        if phase != Phase.CLUSTER:
            return super().deadline(phase)
        return Deadline(self.context.config.cluster.node_timeout_s, "cluster.node_timeout_s")

    async def work(self, child: Child[RayDriver]) -> None:
        address, self._connected = self.context.config.cluster.address, False
        assert address is not None
        try:
            nodes = await child.call(child.service.connect, address)
        except ChildFault as error:
            if self.incarnation:
                raise
            raise ConfigError(
                f"No Ray cluster answers at cluster.address={address}: {error.fault.detail or error.fault.action}\n"
                "Start one with `ray start --head`, and run this on one of its nodes."
            ) from None
        self.state, self._connected = "serving", True
        await self._serve(child, nodes)

    def explain(self, fault: Fault) -> Fault:
        address = self.context.config.cluster.address
        return replace(fault, advice=f"See whether the Ray head is up: ray status --address={address}")

    async def retire(self) -> None:
        if self._connected and self.child is not None and not self.child.lost.done():
            with contextlib.suppress(ChildFault):
                for report in await self.child.call(self.child.service.close_agents):
                    self._tell(report)
        await super().retire()
