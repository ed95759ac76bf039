"""Which node each worker goes to, and which nodes are avoided. Decisions only: the caller has the clock."""

import math
from collections.abc import Mapping, Sequence

from asyncrl.collection.cluster.messages import Loss, Node
from asyncrl.errors import Fault
from asyncrl.process.timing import GiveUp, ModelRestarts, StillTimer

#: How long Ray's count of free CPUs may lag, and how long it may take to notice that a node is gone.
SETTLE_S, _UNNOTICED_S = 1.5, 90.0


class Scheduler:
    def __init__(self) -> None:
        #: How many workers share a CPU.
        self.per_cpu = 1
        self._known: set[str] = set()
        self._budgets: dict[str, ModelRestarts] = {}
        self._avoided_until: dict[str, float] = {}
        self._changed_at = -math.inf
        self._waiting = StillTimer()

    def changed(self, now: float) -> None:
        """An agent was started or has gone."""
        self._changed_at = now

    def usable(self, nodes: Sequence[Node], now: float) -> list[Node]:
        """Those that can take workers. There are none until the count of free CPUs has had time to settle."""
        if now - self._changed_at < SETTLE_S:
            return []
        return [node for node in nodes if self._avoided_until.get(node.id, 0) <= now and node.free_cpus > 0]

    def newcomer(self, usable: Sequence[Node]) -> Node | None:
        """A node that has not been seen before, and has room for a worker."""
        joined = [node for node in usable if node.id not in self._known]
        self._known |= {node.id for node in usable}
        return next(iter(spread([0], joined, {}, self.per_cpu)), None)

    def waited(self, now: float, *, stuck: bool) -> tuple[float, bool]:
        """How long the run has been unable to go on for lack of a node, and whether this is the moment to say so."""
        before, waited_s = self._waiting.still_s, self._waiting.sample(now, stuck or None)
        return waited_s, before < 2 * SETTLE_S <= waited_s

    def worked(self, node: Node) -> None:
        if node.id in self._budgets:
            self._budgets[node.id].worked()

    def avoid(self, node: Node) -> None:
        self._avoided_until[node.id] = math.inf

    def is_news(self, node: Node, loss: Loss) -> bool:
        """An agent that never answered may have been put on a node whose loss is already reported."""
        return loss.answered or node.id not in self._avoided_until

    def lost(
        self, node: Node, loss: Loss, fault: Fault, now: float, most: int | None, window_s: float
    ) -> GiveUp | None:
        """A node whose agents keep being lost is given up. One that Ray may still list is avoided for a while."""
        budget = self._budgets.setdefault(node.id, ModelRestarts(0, window_s, 0, "workers"))
        budget.most = math.inf if most is None else most
        verdict = budget.record(now, fault)
        self._avoided_until[node.id] = now + (_UNNOTICED_S if loss.silent or not loss.answered else 0.0)
        if loss.unusable or isinstance(verdict, GiveUp):
            self.avoid(node)
        return verdict if isinstance(verdict, GiveUp) else None


def spread(
    workers: Sequence[int], nodes: Sequence[Node], held: Mapping[str, int], per_cpu: int
) -> dict[Node, list[int]]:
    """Each goes to the node that has the fewest so far, of those with room. Some may be left out.

    `held` counts the workers that nodes already have, by node id.
    """
    shares: dict[Node, list[int]] = {node: [] for node in nodes}
    for worker in workers:
        roomy = [node for node, share in shares.items() if cpus_for(len(share) + 1, per_cpu) <= node.free_cpus]
        if roomy:
            shares[min(roomy, key=lambda node: held.get(node.id, 0) + len(shares[node]))].append(worker)
    return {node: share for node, share in shares.items() if share}


def cpus_for(workers: int, per_cpu: int) -> float:
    """Ray reserves a fraction only below one CPU, and to four places."""
    return math.floor(workers / per_cpu * 1e4) / 1e4 if workers < per_cpu else math.ceil(workers / per_cpu)
