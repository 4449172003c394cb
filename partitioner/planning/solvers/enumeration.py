"""Listing every cut between two machines, for graphs that have few.

Most networks branch little: ResNet-50 has fewer than two cuts for each node. Their list is made
once, in time linear in its length, and then any objective at any link is one product of matrices.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from partitioner.core.cuts import Flags
from partitioner.core.graph import Graph
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import DOWN, UP, Floats, Placement

# Past this many cuts, a minimum cut is quicker than finishing the list.
CUTS_PER_NODE = 6
CUTS_AT_LEAST = 256
# Only a margin for rounding: the caller checks each placement exactly.
LIMIT_MARGIN = 1 + 1e-6


class Walk(NamedTuple):
    """A depth-first walk through the heads, in which each move adds a node or takes it out again.

    `closed` pairs a move with each tensor whose last reader it moves. Head 0 is empty. Head k + 1
    is the earlier head `parents[k]` and the k-th node that was added.
    """

    nodes: list[int]
    is_added: list[bool]
    closed: list[tuple[int, int]]
    parents: list[int]


class CutList:
    """The heads that the node rules allow, with their quantities."""

    def __init__(self, rules: Constraints, walk: Walk) -> None:
        cost = rules.cost
        self._node_count = cost.node_count
        self._parents = walk.parents
        self._placements: dict[int, Placement] = {}
        entering = np.array(walk.is_added, dtype=bool)
        nodes = np.array(walk.nodes, dtype=np.intp)
        self._added = nodes[entering].tolist()

        # What moving a node to the device changes, if none of its inputs stops crossing by that.
        read = np.array([len(readers) > 0 for readers in cost.graph.consumers])
        results = list(cost.results)
        up = cost.crossing_cost[0, UP]
        down = cost.crossing_cost[0, DOWN]
        gain = np.zeros((cost.node_count + 1, cost.quantity_count), dtype=np.longdouble)
        np.add.at(gain, cost.cuts.producer[read], up[read])
        np.subtract.at(gain, cost.cuts.producer[results], down[results])
        gain[:-1] += cost.node_cost[0]
        gain[:-1] -= cost.node_cost[1]

        # Extended precision, because the server's microseconds are what is left of its hours.
        changes = gain[nodes]
        at, tensors = np.array(walk.closed, dtype=np.intp).reshape(-1, 2).T
        np.subtract.at(changes, at, up[tensors])
        changes[~entering] *= -1
        start = cost.node_cost[1].sum(axis=0, dtype=np.longdouble) + cost.hop_cost[0]
        start += cost.crossing_cost[cost.crossings(cost.uniform(1))].sum(axis=0)
        totals = np.vstack([start, start + np.cumsum(changes, axis=0)[entering]])

        def count_in_each_head(flags: Flags) -> Floats:
            running = np.cumsum(np.where(flags[nodes], np.where(entering, 1, -1), 0))
            return np.append(0, running[entering])

        sizes = count_in_each_head(np.ones(cost.node_count, dtype=bool))
        totals[sizes == cost.node_count] -= cost.hop_cost[0]
        bound = ~rules.allowed[1]
        self._heads = np.flatnonzero(count_in_each_head(bound) == bound.sum())
        self.quantities: Floats = totals[self._heads].astype(float)

    def ranked(self, objective: Floats, limits: list[tuple[Floats, float]]) -> Iterator[Placement]:
        """The heads within `limits`, best first. The sum of the objective's rows breaks ties."""
        rows = objective @ self.quantities.T
        values = rows[0] if len(rows) == 1 else rows.max(axis=0)
        given = 0
        if len(objective) == 1 and not limits and len(values):
            yield self._placement(int(values.argmin()))  # The first is mostly all that is wanted.
            given = 1
        order = np.lexsort((rows.sum(axis=0), values))[given:]
        for weights, most in limits:
            order = order[self.quantities[order] @ weights <= most * LIMIT_MARGIN]
        yield from map(self._placement, order.tolist())

    def _placement(self, row: int) -> Placement:
        placement = self._placements.get(row)
        if placement is None:
            nodes = []
            head = int(self._heads[row])
            while head:
                nodes.append(self._added[head - 1])
                head = self._parents[head - 1]
            placement = np.ones(self._node_count, dtype=np.int8)
            placement[nodes] = 0
            if len(self._placements) < CUTS_AT_LEAST:
                self._placements[row] = placement
        return placement


def list_cuts(rules: Constraints, may_be_on_device: list[bool]) -> CutList | None:
    """Every head of nodes that may be on the device, or None if there are too many."""
    walk = walk_heads(rules.graph, may_be_on_device)
    return None if walk is None else CutList(rules, walk)


def walk_heads(graph: Graph, may_be_on_device: list[bool]) -> Walk | None:
    """A walk through those heads, or None if there are too many.

    Adding nodes in rising order reaches each head exactly once. Ties are left to the caller.
    """
    budget = max(CUTS_AT_LEAST, CUTS_PER_NODE * len(graph.nodes))
    successors: list[list[int]] = [[] for _ in graph.nodes]
    for node, earlier in enumerate(graph.predecessors):
        if may_be_on_device[node]:
            for predecessor in earlier:
                successors[predecessor].append(node)
    waiting = [len(earlier) for earlier in graph.predecessors]
    unread = [len(readers) for readers in graph.consumers]
    inputs = [set(node.inputs) for node in graph.nodes]
    walk = Walk([], [], [], [])
    nodes, is_added, closed, parents = walk
    sources = [node for node, count in enumerate(waiting) if not count and may_be_on_device[node]]
    # Each head on the way: its number, the node that it added, and the nodes yet to try after it.
    stack: list[tuple[int, int | None, list[int]]] = [(0, None, sources[::-1])]
    while stack:
        head, last, ready = stack[-1]
        if ready:
            if len(parents) >= budget:
                return None
            node = ready.pop()
            for tensor in inputs[node]:
                unread[tensor] -= 1
                if not unread[tensor]:
                    closed.append((len(nodes), tensor))
            freed = []
            for successor in successors[node]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    freed.append(successor)
            parents.append(head)
            stack.append((len(parents), node, sorted(ready + freed, reverse=True)))
            nodes.append(node)
            is_added.append(True)
        else:
            stack.pop()
            if last is not None:
                for tensor in inputs[last]:
                    if not unread[tensor]:
                        closed.append((len(nodes), tensor))
                    unread[tensor] += 1
                for successor in successors[last]:
                    waiting[successor] += 1
                nodes.append(last)
                is_added.append(False)
    return walk
