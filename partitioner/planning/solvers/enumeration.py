"""Listing every cut between two machines, for graphs that have few.

Most networks are narrow: ResNet-50 has fewer than two cuts for each node. Their list is made once,
in time linear in its length, and then any objective at any link is one product of matrices.
"""

from collections.abc import Iterator

import numpy as np

from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import DOWN, UP, Floats, Placement

# Past this many cuts, a minimum cut is quicker than finishing the list.
CUTS_PER_NODE = 6
CUTS_AT_LEAST = 256


class CutList:
    """The heads that the node rules allow, with their quantities.

    Each head is an earlier one, its `parent`, and one more node.
    """

    def __init__(
        self, rules: Constraints, walk: list[int], parents: list[int], closed: list[tuple[int, int]]
    ) -> None:
        cost = rules.cost
        self._node_count = cost.node_count
        self._parents = parents
        self._placements: dict[int, Placement] = {}
        steps = np.array(walk, dtype=np.intp)
        entering = steps >= 0
        nodes = np.where(entering, steps, ~steps)
        self._added = [-1, *nodes[entering].tolist()]

        # What moving a node to the device changes, if none of its inputs stops crossing by that.
        read = np.array([len(readers) > 0 for readers in cost.graph.consumers])
        returned = np.zeros(len(read), dtype=bool)
        returned[cost.read_tensor[cost.read_by == cost.node_count]] = True
        up = cost.crossing_cost[0, UP]
        down = cost.crossing_cost[0, DOWN]
        gain = np.zeros((cost.node_count + 1, cost.quantity_count), dtype=np.longdouble)
        np.add.at(gain, cost.producer, up * read[:, None] - down * returned[:, None])
        gain[:-1, cost.compute[0]] = cost.node_s[0]
        gain[:-1, cost.compute[1]] = -cost.node_s[1]

        # Extended precision, because the server's microseconds are what is left of its hours.
        changes = gain[nodes]
        at, tensors = np.array(closed, dtype=np.intp).reshape(-1, 2).T
        np.subtract.at(changes, at, up[tensors])
        changes[~entering] *= -1
        start = cost.quantities(cost.uniform(1)).astype(np.longdouble)
        start[cost.compute[1]] = cost.node_s[1].sum(dtype=np.longdouble)
        totals = np.vstack([start, start + np.cumsum(changes, axis=0)[entering]])

        def count(flags: Floats) -> Floats:
            running = np.cumsum(np.where(entering, 1, -1) * flags[nodes])
            return np.append(0, running[entering])

        sizes = count(np.ones(cost.node_count))
        totals[sizes == cost.node_count] -= cost.hop_cost[0]
        bound = ~rules.allowed[1]
        self._heads = np.flatnonzero(count(bound * 1.0) == bound.sum())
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
            # Only a margin for rounding: the caller checks each head exactly.
            order = order[self.quantities[order] @ weights <= most * (1 + 1e-6)]
        yield from map(self._placement, order.tolist())

    def _placement(self, row: int) -> Placement:
        placement = self._placements.get(row)
        if placement is None:
            nodes = []
            head = int(self._heads[row])
            while head:
                nodes.append(self._added[head])
                head = self._parents[head]
            placement = np.ones(self._node_count, dtype=np.int8)
            placement[nodes] = 0
            if len(self._placements) < CUTS_AT_LEAST:
                self._placements[row] = placement
        return placement


def list_cuts(rules: Constraints, may_be_on_device: list[bool]) -> CutList | None:
    """Every head of nodes that may be on the device, or None if there are too many.

    Adding nodes in rising order reaches each head exactly once. The walk is depth first: it
    records a node on the way in and its complement on the way out. Ties are left to the caller.
    """
    graph = rules.graph
    budget = max(CUTS_AT_LEAST, CUTS_PER_NODE * len(graph.nodes))
    successors: list[list[int]] = [[] for _ in graph.nodes]
    for node, earlier in enumerate(graph.predecessors):
        if may_be_on_device[node]:
            for predecessor in earlier:
                successors[predecessor].append(node)
    waiting = [len(earlier) for earlier in graph.predecessors]
    unread = [len(readers) for readers in graph.consumers]
    inputs = [set(node.inputs) for node in graph.nodes]
    walk: list[int] = []
    closed: list[tuple[int, int]] = []
    parents = [0]
    sources = [node for node, count in enumerate(waiting) if not count and may_be_on_device[node]]
    stack = [(0, -1, sources[::-1])]
    while stack:
        head, last, ready = stack[-1]
        if ready:
            if len(parents) > budget:
                return None
            node = ready.pop()
            for tensor in inputs[node]:
                unread[tensor] -= 1
                if not unread[tensor]:
                    closed.append((len(walk), tensor))
            freed = []
            for successor in successors[node]:
                waiting[successor] -= 1
                if not waiting[successor]:
                    freed.append(successor)
            stack.append((len(parents), node, sorted(ready + freed, reverse=True)))
            parents.append(head)
            walk.append(node)
        else:
            stack.pop()
            if last >= 0:
                for tensor in inputs[last]:
                    if not unread[tensor]:
                        closed.append((len(walk), tensor))
                    unread[tensor] += 1
                for successor in successors[last]:
                    waiting[successor] += 1
                walk.append(~last)
    return CutList(rules, walk, parents, closed)
