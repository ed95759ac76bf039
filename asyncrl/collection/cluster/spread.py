"""Which node each worker goes to. Decisions only."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from asyncrl.collection.cluster.messages import Node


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
