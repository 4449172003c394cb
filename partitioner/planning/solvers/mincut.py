"""The best placement for one row of weights, as a minimum s-t cut.

Each node has a vertex for each hop, which is on the source's side if the node lies on the device's
side of that hop. A tensor with several readers gets a vertex of its own, so that it is paid for
once. Arcs that no cut can afford keep nodes in order. This is Stone's construction ("Multiprocessor
scheduling with the aid of network flow algorithms", 1977), in one layer for each hop.

The U shape is solved without its order, so the caller checks that the result is a cut.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from partitioner.core.cuts import Flags, Indices, Pairs
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import DOWN, UP, Floats, Placement

# scipy's flows wrap at 2**31, and the residual of an arc includes its opposite's flow.
_UNITS = 2**29 - 1
TOLERANCE = 1e-7


class Network:
    """The arcs for one set of rules. Only their capacities depend on the weights."""

    def __init__(self, rules: Constraints, allowed: Flags) -> None:
        self.cost = cost = rules.cost
        count = cost.node_count
        hops = cost.hops
        self._vertices = vertices = np.arange(hops * count).reshape(hops, count)
        self._source = source = vertices.size
        self._sink = sink = source + 1
        self._size = sink + 1

        self._fixed: list[tuple[Indices, Indices]] = []
        beyond = np.vstack([vertices, np.full(count, source)])
        within = np.vstack([np.full(count, sink), vertices])
        self._fixed.append((vertices[:-1].ravel(), vertices[1:].ravel()))
        self._fixed.append((beyond[~allowed], within[~allowed]))
        for one, other in (cost.cuts.same_machine, cost.cuts.same_machine[::-1]):
            self._fixed.append((vertices[:, one].ravel(), vertices[:, other].ravel()))
        earlier, later = np.zeros((2, 0), np.intp) if cost.topology.is_u_shaped else cost.cuts.order
        self._fixed.append((vertices[:, later].ravel(), vertices[:, earlier].ravel()))
        # Each node that has successors, with one of them; and likewise for predecessors.
        self._successors = _one_pair_each(earlier, later)
        self._predecessors = _one_pair_each(later, earlier)

        # The arcs whose capacities vary, in the order in which `_capacities` lists them.
        arcs = [self._tensor_arcs(hop, way) for hop in range(hops) for way in (UP, DOWN)]
        self._tensor_cost = np.vstack([prices for _, _, prices in arcs])
        varying = [(tails, heads) for tails, heads, _ in arcs]
        for own in vertices:
            forward = np.full(count, sink)
            forward[self._successors.first] = own[self._successors.second]
            backward = np.full(count, source)
            backward[self._predecessors.first] = own[self._predecessors.second]
            varying += [(own, forward), (backward, own)]
        tails, heads = map(np.concatenate, zip(*varying, *self._fixed, strict=True))

        # With every arc's opposite present, scipy returns flows in this very layout.
        keys = np.concatenate([tails * self._size + heads, heads * self._size + tails])
        unique, slots = np.unique(keys, return_inverse=True)
        self._tails, self._heads = (part.astype(np.int32) for part in divmod(unique, self._size))
        self._row_starts = np.searchsorted(self._tails, np.arange(self._size + 1)).astype(np.int32)
        varying_count = sum(len(tails) for tails, _ in varying)
        self._slots = slots[:varying_count]
        self._fixed_slots = slots[varying_count : len(tails)]
        self._is_of_nodes = cost.node_cost.any(axis=(0, 1))
        self._node_capacities: dict[bytes, Floats] = {}

    def _tensor_arcs(self, hop: int, way: int) -> tuple[Indices, Indices, Floats]:
        cost = self.cost
        vertex = np.append(self._vertices[hop], self._source)
        reads = cost.may_come_down if way == DOWN else slice(None)
        read = cost.cuts.reads.tensor[reads]
        readers = vertex[cost.cuts.reads.reader[reads]]
        tensors, first, inverse, counts = np.unique(
            read, return_index=True, return_inverse=True, return_counts=True
        )
        ends = readers[first]
        ends[counts > 1] = self._size + np.arange((counts > 1).sum())
        self._size += int((counts > 1).sum())
        shared = counts[inverse] > 1
        paid = (vertex[cost.cuts.producer[tensors]], ends)
        fanned = (ends[inverse][shared], readers[shared])
        self._fixed.append(fanned if way == UP else (fanned[1], fanned[0]))
        tails, heads = paid if way == UP else paid[::-1]
        return tails, heads, cost.crossing_cost[hop, way, tensors]

    def _capacities(self, weights: Floats) -> Floats:
        """Capacities for which a cut's value is its price, less a constant.

        What a node costs on one side is handed on along an ordering arc, to the end of the graph.
        No cut changes its value by that, and the flow then needs a few long paths where it would
        have needed one of every length.
        """
        if (key := weights[self._is_of_nodes].tobytes()) not in self._node_capacities:
            prices = self.cost.node_prices(weights)
            parts = []
            for extra in prices[:-1] - prices[1:]:
                parts += _handed_on(np.maximum(extra, 0), *self._successors)
                parts += _handed_on(np.maximum(-extra, 0), *np.flip(self._predecessors, axis=1))
            self._node_capacities = {key: np.array(parts)}
        values = np.concatenate([self._tensor_cost @ weights, self._node_capacities[key]])
        return np.bincount(self._slots, values, len(self._tails)).astype(float)

    def minimum(self, weights: Floats, enough: float) -> Placement | None:
        """The best placement, with every hop counted as in use; None if there is none.

        `enough` is the price of some placement, or infinity. Flows are whole numbers, so each
        round scales what is left of the capacities to the gap that remains, until the flow proves
        the cut to within `TOLERANCE`.
        """
        residual = self._capacities(weights)
        most = float(residual.sum()) or 1.0
        # With three tiers a cut's value can exceed its price, and then the first guess is too low.
        gap = min(enough, most) or most
        residual[self._fixed_slots] = np.inf
        while True:
            scale = _UNITS / (2 * gap)
            whole = np.minimum(residual * scale, 2 * _UNITS).astype(np.int32)
            result = maximum_flow(self._matrix(whole), self._source, self._sink)
            if result.flow_value >= _UNITS:
                if gap >= most:
                    return None
                gap = most
                continue
            flow = result.flow.data
            side = self._reachable(whole > flow)
            residual = np.maximum(residual - flow / scale, 0)
            gap = float(residual[side[self._tails] & ~side[self._heads]].sum())
            placement: Placement = (~side[self._vertices]).sum(axis=0, dtype=np.int8)
            if gap <= TOLERANCE * (weights @ self.cost.quantities(placement)) + 1e-30:
                return placement

    def _matrix(self, data: NDArray[np.int32]) -> csr_matrix:
        return csr_matrix((data, self._heads, self._row_starts), shape=(self._size, self._size))

    def _reachable(self, open_arcs: Flags) -> Flags:
        # A full arc is bent back to the source, which is quicker than taking it out.
        heads = np.where(open_arcs, self._heads, np.int32(self._source))
        arcs = csr_matrix((np.ones(len(heads)), heads, self._row_starts), shape=(self._size,) * 2)
        side = np.zeros(self._size, dtype=bool)
        side[breadth_first_order(arcs, self._source, return_predecessors=False)] = True
        return side


def _one_pair_each(nodes: Indices, others: Indices) -> Pairs:
    """Each of `nodes` once, in rising order, with the last of `others` that it is paired with."""
    distinct, last = np.unique(nodes[::-1], return_index=True)
    return Pairs(distinct, others[::-1][last])


def _handed_on(prices: Floats, givers: Indices, takers: Indices) -> list[float]:
    """The prices after each giver in turn has added its own to its taker's."""
    totals: list[float] = prices.tolist()
    for giver, taker in zip(givers.tolist(), takers.tolist(), strict=True):
        totals[taker] += totals[giver]
    return totals
