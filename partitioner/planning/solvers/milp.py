"""The best placement under any objective and limits, as an integer program."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from partitioner.core.cuts import Flags, Indices
from partitioner.core.errors import PartitionerError
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import DOWN, UP, Floats, Placement

# An integer program with more open choices than this is solved to `COARSE_GAP`, and not exactly.
EXACT_CHOICES = 60
COARSE_GAP = 1e-3
# HiGHS stops at an absolute gap of 1e-6, so objectives are scaled to about this.
_OBJECTIVE_SIZE = 1e3


class Outcome(NamedTuple):
    """The best placement found, if any; what none can beat; and whether the search finished."""

    placement: Placement | None
    bound: float
    finished: bool


class Milp:
    """Placements whose farthest node is at the position `reach`, within `limits`.

    `beyond[h, node]` is 1 if the node lies beyond hop h, and `passes[h, direction, tensor]` is 1
    if the tensor passes it. `scale` is about the objective's size, and none larger is wanted.
    """

    def __init__(
        self,
        rules: Constraints,
        allowed: Flags,
        reach: int,
        objective: Floats,
        scale: float,
        limits: list[tuple[Floats, float]],
    ) -> None:
        self.rules = rules
        self.cost = cost = rules.cost
        self._scale = scale
        count = cost.node_count
        self._upper: list[float] = []
        self._entries: list[tuple[Indices, Indices, Floats]] = []
        self._limits: list[float] = []

        self._zero, self._one = self._variables(np.array([0, 1]))
        self._beyond = self._variables(np.ones((cost.hops, count)))
        self._at_least = np.vstack(
            [np.full(count, self._one), self._beyond, np.full(count, self._zero)]
        )
        self._forbid(~allowed)
        self._keep_order()

        limits = [*limits, *((row, scale) for row in objective)]
        affordable = np.all([cost.crossing_cost @ row <= most for row, most in limits], axis=0)
        self._passes = self._variables(affordable)
        self._charge_crossings()

        # Each quantity as a row over the variables. What is ruled out is left out of it, so that
        # no coefficient dwarfs its limit.
        quantities = np.zeros((len(self._upper), cost.quantity_count))
        quantities[self._passes] = np.where(affordable[..., None], cost.crossing_cost, 0.0)
        quantities[self._one] = cost.hop_cost[:reach].sum(axis=0)
        for position, own in enumerate(np.where(allowed[..., None], cost.node_cost, 0.0)):
            np.add.at(quantities, self._at_least[position], own)
            np.subtract.at(quantities, self._at_least[position + 1], own)
        if cost.last_stage_cost is not None:
            moved = cost.last_stage_cost - cost.node_cost[0]
            quantities[self._last] = np.where(allowed[0, :, None], moved, 0.0)
        everything = np.arange(len(quantities))
        for row, most in limits[: -len(objective)]:
            self._at_most(everything, quantities @ row / (most or 1), 1 if most else 0)
        self._value = self._variables(np.array([1 + 1e-9]))
        for row in objective:
            self._at_most(
                np.append(everything, self._value), np.append(quantities @ row / scale, -1), 0
            )
        self.is_small = (allowed.sum(axis=0) - 1).sum() <= EXACT_CHOICES

    def _variables(self, upper: ArrayLike) -> Indices:
        bounds = np.asarray(upper, dtype=float)
        self._upper += bounds.ravel().tolist()
        return np.arange(len(self._upper) - bounds.size, len(self._upper)).reshape(bounds.shape)

    def _at_most(self, variables: Indices, coefficients: Floats, limit: float) -> None:
        used = coefficients != 0
        self._entries.append(
            (np.full(used.sum(), len(self._limits)), variables[used], coefficients[used])
        )
        self._limits.append(limit)

    def _cover(self, small: Any, *large: Any) -> None:
        """Element by element, `small` is at most the sum of `large`."""
        columns = [part.ravel() for part in np.broadcast_arrays(small, *large)]
        rows = len(self._limits) + np.arange(len(columns[0]))
        for index, column in enumerate(columns):
            self._entries.append((rows, column, np.full(len(rows), -1.0 if index else 1.0)))
        self._limits += [0.0] * len(rows)

    def _forbid(self, forbidden: Flags) -> None:
        self._cover(self._beyond[1:], self._beyond[:-1])
        self._cover(self._at_least[:-1][forbidden], self._at_least[1:][forbidden])

    def _keep_order(self) -> None:
        beyond = self._beyond
        earlier, later = self.cost.cuts.order
        one, other = self.cost.cuts.same_machine
        self._cover(beyond[:, one], beyond[:, other])
        self._cover(beyond[:, other], beyond[:, one])
        if not self.cost.topology.is_u_shaped:
            self._cover(beyond[:, earlier], beyond[:, later])
            return
        # In the U shape a node may be nearer than its predecessor only if it is in the last stage.
        self._last = last = self._variables(np.ones(self.cost.node_count))
        self._cover(beyond[:, earlier], beyond[:, later], last[later])
        self._cover(*(last[nodes] for nodes in self.cost.stage_order.pairs))
        for pair in zip(last, beyond[0], strict=True):
            self._at_most(np.array(pair), np.ones(2), 1)
        if self.cost.last_stage_cost is not None:
            self._keep_last_stage_least()

    def _keep_last_stage_least(self) -> None:
        """A node is in the last stage only if something before it is there, or on the server.

        Nodes that hold one another in one stage count as one, or they could be each other's reason.
        """
        earlier, later = self.cost.stage_order.pairs
        count = self.cost.node_count
        order = coo_matrix((np.ones(len(earlier)), (earlier, later)), shape=(count, count))
        _, group = connected_components(order, connection="strong")
        for node in range(count):
            before = np.unique(
                earlier[(group[later] == group[node]) & (group[earlier] != group[node])]
            )
            self._cover(self._last[node], *self._last[before], *self._beyond[0, before])

    def _charge_crossings(self) -> None:
        cost = self.cost
        beyond = np.column_stack([self._beyond, np.full(cost.hops, self._zero)])
        tensor, producer, reader = cost.cuts.reads
        source = beyond[:, producer]
        target = beyond[:, reader]
        self._cover(target, source, self._passes[:, UP, tensor])
        back = cost.may_come_down
        self._cover(source[:, back], target[:, back], self._passes[:, DOWN, tensor[back]])

    def exclude(self, placement: Placement) -> None:
        """Rule out exactly this placement."""
        chosen = (placement > np.arange(self.cost.hops)[:, None]).ravel()
        self._at_most(self._beyond.ravel(), np.where(chosen, 1.0, -1.0), chosen.sum() - 1)

    def limit_memory(self, moment: int) -> None:
        """Keep the device's memory within its limit at one moment of the step."""
        memory = self.rules.memory
        limit = self.rules.options.memory_limit_bytes
        assert memory and limit is not None
        block_bytes, kept_bytes = memory.terms(moment)
        # A block is spared only if all of its holders are beyond the first hop.
        blocks = np.flatnonzero(block_bytes)
        spared = self._variables(np.ones(len(blocks)))
        holders = [memory.holders[block] for block in blocks]
        nodes = np.array([node for group in holders for node in group], dtype=np.intp)
        self._cover(np.repeat(spared, list(map(len, holders))), self._beyond[0, nodes])
        working = memory.working_bytes[moment]
        variables = [spared, self._beyond[0, memory.running[[moment]]], *self._passes[0]]
        sizes = np.concatenate([-block_bytes[blocks], [-working], *kept_bytes])
        room = limit - memory.input_bytes - working - block_bytes.sum()
        self._at_most(np.concatenate(variables), sizes / (limit or 1), room / (limit or 1))

    def solve(self, time_limit_s: float, most: float, *, presolve: bool) -> Outcome:
        """Search for at most `time_limit_s`, for an objective of at most `most`."""
        size = len(self._upper)
        upper = np.array(self._upper)
        upper[self._value] = np.minimum(upper[self._value], most / self._scale)
        rows, columns, values = map(np.concatenate, zip(*self._entries, strict=True))
        matrix = coo_matrix((values, (rows, columns)), shape=(len(self._limits), size))
        price, integral, lower = np.zeros((3, size))
        price[self._value] = _OBJECTIVE_SIZE
        integral[self._beyond] = 1
        lower[self._one] = 1
        result = milp(
            price,
            integrality=integral,
            bounds=Bounds(lower, upper),
            constraints=LinearConstraint(matrix, ub=self._limits),
            options={
                "presolve": presolve,
                "time_limit": max(time_limit_s, 0.0),
                "mip_rel_gap": 0.0 if self.is_small else COARSE_GAP,
            },
        )
        # scipy gives a model that HiGHS rejects the same status as an infeasible one.
        if result.status == 2 and "infeasible" in result.message:
            return Outcome(None, np.inf, finished=True)
        if result.status not in (0, 1):
            raise PartitionerError(f"The integer program failed: {result.message}")
        placement = None
        if result.x is not None:
            placement = np.rint(result.x[self._beyond]).sum(axis=0).astype(np.int8)
        bound = max(0.0, result.get("mip_dual_bound") or 0.0) * self._scale / _OBJECTIVE_SIZE
        return Outcome(placement, bound, finished=result.status == 0)
