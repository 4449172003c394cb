"""Ruling out positions for nodes before a search, which makes the search much smaller."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from partitioner.core.cuts import Flags, Indices
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import Floats


class Reductions:
    """A node on the device brings its ancestors along, and one on the server its descendants."""

    def __init__(self, rules: Constraints) -> None:
        self.rules = rules
        self.cost = rules.cost

    def by_memory(self) -> Flags:
        """The allowed positions, less the device for nodes whose ancestors alone do not fit."""
        rules = self.rules
        allowed = self.rules.allowed.copy()
        limit = rules.options.memory_limit_bytes
        if limit is None or rules.memory is None or self.cost.topology.is_u_shaped:
            return allowed
        # A node that fits shows that its ancestors do, and one that does not, its descendants.
        fit = 0
        too_large = 0
        ancestors, descendants = self._relatives
        for node in _spread(self.cost.node_count):
            if not (fit | too_large) >> node & 1:
                if rules.memory.use(self._flags(ancestors[node])).max() <= limit:
                    fit |= ancestors[node]
                else:
                    too_large |= descendants[node]
        allowed[0] &= ~self._flags(too_large)
        return allowed

    def by_limits(self, allowed: Flags, limits: list[tuple[Floats, float]]) -> Flags:
        """`allowed`, less the positions at which computing alone goes over a limit."""
        cost = self.cost
        is_u_shaped = cost.topology.is_u_shaped
        allowed = allowed.copy()
        for weights, most in limits:
            everywhere = cost.node_prices(weights)
            prices = np.where(allowed, everywhere, np.inf)
            least = prices.min(axis=0)
            if not everywhere.any() or not np.isfinite(least.sum() + most):
                continue
            for position, own in enumerate(prices):
                nodes = np.flatnonzero(allowed[position] & (allowed.sum(axis=0) > 1))
                # Ancestors are no farther and descendants no nearer. In a U, either may be home.
                spans = [prices[: position + 1], prices[position:]]
                if is_u_shaped:
                    spans = [prices[:1]] * 2 if position == 0 else []
                brought = [
                    self._sums(relatives, nodes, np.minimum(span.min(axis=0) - least, 2 * most + 1))
                    for relatives, span in zip(self._relatives, spans, strict=False)
                ]
                extra = np.min(brought, axis=0) if is_u_shaped and brought else sum(brought)
                bound = least.sum() + own[nodes] - least[nodes] + extra
                allowed[position, nodes] = bound <= most * (1 + 1e-9)
        return allowed

    def halves(self, allowed: Flags) -> list[Flags]:
        """Two parts that hold every cut within `allowed`, each with fewer choices; or none."""
        if self.cost.topology.is_u_shaped:
            return self._ends_of_u(allowed)
        ancestors, descendants = self._relatives
        open_hops = [
            allowed[: h + 1].any(0) & allowed[h + 1 :].any(0) for h in range(self.cost.hops)
        ]
        hop = int(np.argmax([flags.sum() for flags in open_hops]))
        nodes = np.flatnonzero(open_hops[hop]).tolist()
        undecided = sum(1 << node for node in nodes)

        def settled(node: int) -> int:
            return min((bits[node] & undecided).bit_count() for bits in (ancestors, descendants))

        pivot = max(nodes, key=settled)
        if settled(pivot) < len(nodes) / 10:
            return []
        near = allowed.copy()
        far = allowed.copy()
        near[hop + 1 :, self._flags(ancestors[pivot])] = False
        far[: hop + 1, self._flags(descendants[pivot])] = False
        return [far, near]

    def _ends_of_u(self, allowed: Flags) -> list[Flags]:
        """A node that must be on the device is in the first stage or in the last."""
        free = allowed[1:].any(axis=0)
        undecided = sum(1 << node for node in np.flatnonzero(free).tolist())
        for node in np.flatnonzero(~free).tolist():
            if all(bits[node] & undecided for bits in self._relatives):
                first = allowed.copy()
                last = allowed.copy()
                for part, bits in zip((first, last), self._relatives, strict=True):
                    part[1:, self._flags(bits[node])] = False
                return [last, first]
        return []

    def _sums(self, relatives: list[int], nodes: Indices, values: Floats) -> Floats:
        """For each of `nodes`, the sum of `values` over its relatives other than itself."""
        if not values.any():
            return np.zeros(len(nodes))
        return np.array([values @ self._flags(relatives[n] ^ 1 << n) for n in nodes.tolist()])

    @cached_property
    def _relatives(self) -> tuple[list[int], list[int]]:
        """Each node's ancestors and descendants, itself included, as bits."""
        ancestors = [1 << node for node in range(self.cost.node_count)]
        descendants = ancestors.copy()
        pairs = np.transpose(self.cost.cuts.order).tolist()
        for earlier, later in pairs:
            ancestors[later] |= ancestors[earlier]
        for earlier, later in reversed(pairs):
            descendants[earlier] |= descendants[later]
        return ancestors, descendants

    def _flags(self, bits: int) -> Flags:
        count = self.cost.node_count
        packed = np.frombuffer(bits.to_bytes(count // 8 + 1, "little"), dtype=np.uint8)
        return np.unpackbits(packed, count=count, bitorder="little").view(bool)


def _spread(count: int) -> Iterator[int]:
    """Every number below `count`, coarsely spaced ones first."""
    stride = 1 << count.bit_length()
    while stride:
        yield from range(stride - 1, count, 2 * stride)
        stride //= 2
