"""Listing the cuts of a U whose two ends are priced differently, for graphs that have few heads.

A U is two heads, one inside the other: the device's first stage, and that with the server's nodes.
There are too many pairs to price them all. So each first stage waits in a queue under a bound that
counts only computing, and its pairs are priced, all at once, only when that bound comes up.
"""

import heapq
from collections.abc import Iterator
from functools import cache

import numpy as np

from partitioner.core.cuts import Flags, Indices
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import DOWN, UP, Floats, Placement
from partitioner.planning.solvers.enumeration import LIMIT_MARGIN, Walk, walk_heads

# The tables have an entry for each head and each node or tensor.
_MOST_ENTRIES = 20_000_000
_UNPRICED = -1


class PairList:
    """`_holds[head, node]` and `_unread[head, tensor]`, the readers outside it, describe a head."""

    def __init__(self, rules: Constraints, walk: Walk) -> None:
        self._rules = rules
        self._cost = cost = rules.cost
        graph = cost.graph
        added = [node for node, is_added in zip(walk.nodes, walk.is_added, strict=True) if is_added]
        self._holds: Flags = np.zeros((len(added) + 1, cost.node_count), dtype=bool)
        self._unread = np.zeros((len(added) + 1, len(graph.tensors)), dtype=np.int32)
        self._unread[0] = np.bincount(cost.cuts.reads.tensor, minlength=len(graph.tensors))
        for head, (parent, node) in enumerate(zip(walk.parents, added, strict=True), 1):
            self._holds[head] = self._holds[parent]
            self._holds[head, node] = True
            self._unread[head] = self._unread[parent]
            self._unread[head, list(graph.nodes[node].inputs)] -= 1
        self._packed = np.packbits(self._holds, axis=1)
        with_user = np.column_stack([self._holds, np.ones(len(self._holds), dtype=bool)])
        self._leaving = with_user[:, cost.cuts.producer] & (self._unread > 0)

        # A pair's quantities are a part for each of its heads, and what crosses from the first.
        in_head, on_server = cost.node_cost
        assert cost.last_stage_cost is not None
        self._of_first = self._holds @ (in_head - on_server) + cost.hop_cost[0]
        self._of_second = self._holds @ on_server + ~self._holds @ cost.last_stage_cost
        self._of_second += self._leaving @ cost.crossing_cost[0, DOWN]

        off_device, off_server = ~rules.allowed
        self._may_be_first = ~self._holds[:, off_device].any(axis=1)
        self._may_be_second = self._holds[:, off_device].all(axis=1)
        self._off_server_counts = self._holds[:, off_server].sum(axis=1)
        self._fits = cache(self._fits_uncached)

    def ranked(self, objective: Floats, limits: list[tuple[Floats, float]]) -> Iterator[Placement]:
        """The placements within `limits`, best first."""
        firsts = np.flatnonzero(self._may_be_first)
        bounds = self._bounds(objective)[firsts]
        queue = [
            (b, first, _UNPRICED) for b, first in zip(bounds.tolist(), firsts.tolist(), strict=True)
        ]
        heapq.heapify(queue)
        rest: dict[int, Iterator[tuple[float, int]]] = {}
        while queue:
            _, first, second = heapq.heappop(queue)
            if second == _UNPRICED:
                rest[first] = self._priced(first, objective, limits)
            elif (placement := self._placement(first, second)) is not None:
                yield placement
            if following := next(rest[first], None):
                heapq.heappush(queue, (following[0], first, following[1]))

    def _bounds(self, objective: Floats) -> Floats:
        """Each first stage's objective if nothing crossed, and the rest ran where quickest."""
        assert self._cost.last_stage_cost is not None
        in_head, on_server = self._cost.node_cost @ objective.T
        elsewhere = np.minimum(on_server, self._cost.last_stage_cost @ objective.T)
        bounds: Floats = (self._holds @ in_head + ~self._holds @ elsewhere).max(axis=1)
        return bounds

    def _priced(
        self, first: int, objective: Floats, limits: list[tuple[Floats, float]]
    ) -> Iterator[tuple[float, int]]:
        """The value of each second head that goes with `first`, best first."""
        if not self._fits(first, is_inside=True):
            return iter(())
        seconds, quantities = self._pairs(first)
        if limits:
            weights, most = map(np.array, zip(*limits, strict=True))
            within = (quantities @ weights.T <= most * LIMIT_MARGIN).all(axis=1)
            seconds = seconds[within]
            quantities = quantities[within]
        values = (quantities @ objective.T).max(axis=1)
        order = np.argsort(values, kind="stable")
        return zip(values[order].tolist(), seconds[order].tolist(), strict=True)

    def _pairs(self, first: int) -> tuple[Indices, Floats]:
        """The second heads that the rules about nodes allow with `first`, and their quantities."""
        cost = self._cost
        if self._holds[first].all():
            return np.array([first]), cost.quantities(cost.uniform(0))[None]
        own = self._packed[first]
        is_allowed = (self._packed & own == own).all(axis=1) & self._may_be_second
        is_allowed &= self._off_server_counts == self._off_server_counts[first]
        is_allowed[first] = False
        seconds = np.flatnonzero(is_allowed)
        leaving = np.flatnonzero(self._leaving[first])
        unread = self._unread[np.ix_(seconds, leaving)]
        up, down = cost.crossing_cost[0][:, leaving][[UP, DOWN]]
        quantities = self._of_first[first] + self._of_second[seconds]
        quantities += (unread < self._unread[first, leaving]) @ up
        # What the first stage made for the last one is on the device, so it does not come down.
        quantities -= (unread > 0) @ down
        return seconds, quantities

    def _placement(self, first: int, second: int) -> Placement | None:
        """None if a node of the last stage would run in the first, as another pair has it."""
        if not self._fits(second, is_inside=False):
            return None
        placement: Placement = (self._holds[second] & ~self._holds[first]).astype(np.int8)
        is_first = self._cost.stages(placement) == 0
        return placement if np.array_equal(is_first, self._holds[first]) else None

    def _fits_uncached(self, head: int, *, is_inside: bool) -> bool:
        """Whether the nodes inside that head, or outside it, keep to the memory limit alone."""
        limit = self._rules.options.memory_limit_bytes
        if limit is None:
            return True
        assert self._rules.memory
        return bool(self._rules.memory.use(self._holds[head] == is_inside).max() <= limit)


def list_pairs(rules: Constraints) -> PairList | None:
    """The list, or None if the graph has too many heads."""
    graph = rules.graph
    walk = walk_heads(graph, [True] * len(graph.nodes))
    if (
        walk is None
        or len(walk.parents) * max(len(graph.nodes), len(graph.tensors)) > _MOST_ENTRIES
    ):
        return None
    return PairList(rules, walk)
