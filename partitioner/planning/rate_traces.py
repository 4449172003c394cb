"""Planning for a link whose rate changes.

A cut's price is its mean over every moment at which a step could begin to send. That is not linear
in the bytes, since a long transfer averages more of the rate trace than a short one. So cuts are
tried one by one, in the order of their price at the highest rates, which none can beat.
"""

import bisect
import itertools
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link, RateTrace
from partitioner.core.plan import Plan, Plans, RateTracePlan, RunnerUp
from partitioner.planning import alternatives
from partitioner.planning.changing_link import ChangingLink, Exchange
from partitioner.planning.cost import DOWN, UP, Floats, Placement
from partitioner.planning.problem import Problem
from partitioner.planning.solvers.question import Solution

# Trying a cut takes about a millisecond.
_MOST_LISTED_CUTS = 5000
_SAMPLED_CUT_POINTS = 300
# What an outage counts as, where the best cut at a steady rate is wanted.
_LEAST_BPS = 1.0


class RateTraceProblem:
    """`link` gives the round trip, the radio and, if `downlink` is None, the downlink's ratio."""

    def __init__(
        self, problem: Problem, link: Link, uplink: RateTrace, downlink: RateTrace | None
    ) -> None:
        if problem.options.objective == "throughput" or problem.options.deadline_s is not None:
            raise PartitionerError(
                "A trace takes latency or energy as its objective, and no deadline."
            )
        self.problem = problem
        self._cost = problem.cost
        self._shape = link
        self._link = ChangingLink(uplink, downlink, link.downlink_bps / link.uplink_bps)
        up = self._link.up
        down = self._link.down
        self._mean = self._steady(up.mean_bps, down.mean_bps)
        self._peak = self._steady(up.rates_bps.max(), down.rates_bps.max())

    def best(self) -> RateTracePlan:
        """The best fixed cut, and what choosing again in each interval would gain."""
        (solution,), is_proven = self._best_few(1)
        fixed = self._price(solution.placement, solution if is_proven else None)
        least = self._by_interval(solution.placement)
        choice = np.zeros(len(least), dtype=int)
        for number, placement in enumerate(self._steady_best, 1):
            values = self._by_interval(placement)
            better = values < least * (1 - 1e-9)
            least[better] = values[better]
            choice[better] = number
        replanned = min(float(least.sum()), fixed.value)
        gain = 1 - replanned / fixed.value if fixed.value else 0.0
        switches = int(np.count_nonzero(np.diff(choice)))
        return RateTracePlan(fixed, replanned, gain, switches, self._link.duration_s)

    def runners_up(self, count: int) -> list[RunnerUp]:
        """The next-best fixed cuts."""
        solutions, _ = self._best_few(1 + count)
        best, *others = (self._price(solution.placement) for solution in solutions)
        return [RunnerUp(plan, alternatives.ties(self.problem, best, plan)) for plan in others]

    def cut_points(self) -> Plans:
        """The price of every cut point along the rate trace."""
        points = self.problem.cut_points(self._mean)
        return Plans(self._price(self.problem.placement_of(plan)) for plan in points)

    def pareto_front(self) -> Plans:
        """The cuts tried that no other beats in both latency and energy, fastest first."""
        placements = [solution.placement for solution in self._best_few(_MOST_LISTED_CUTS)[0]]
        steady = alternatives.front_of(self.problem, self._mean)
        placements += map(self.problem.placement_of, steady)
        points = []
        for placement in placements:
            quantities = self.problem.quantities(placement)
            link = self._equivalent(quantities)
            total_s = float(self._cost.seconds(link) @ quantities)
            energy_j = float(self._cost.joules(link) @ quantities)
            points.append((total_s, energy_j, placement))
        front = []
        least_j = np.inf
        for _, energy_j, placement in sorted(points, key=lambda point: point[:2]):
            if energy_j < least_j:
                least_j = energy_j
                front.append(self._price(placement))
        return Plans(front)

    def _best_few(self, count: int) -> tuple[list[Solution], bool]:
        """The `count` best cuts, and whether they are proven to be."""
        search = self.problem.search
        placements = {own.tobytes(): own for own in self._steady_best}
        if not search.cut_list:
            every = 1 + self._cost.node_count // _SAMPLED_CUT_POINTS
            for plan in self.problem.cut_points(self._mean, every):
                if not plan.violations:
                    placement = self.problem.placement_of(plan)
                    placements[placement.tobytes()] = placement
        found = sorted(map(self._tried, placements.values()), key=lambda own: own.value)
        if not search.cut_list:
            return found[:count], False
        at_peak = search.listed(search.question(self._peak, excluded=placements))
        for bound in itertools.islice(at_peak, _MOST_LISTED_CUTS):
            if len(found) >= count and bound.value >= found[count - 1].value:
                return found[:count], True
            bisect.insort(found, self._tried(bound.placement), key=lambda own: own.value)
        return found[:count], next(at_peak, None) is None

    @cached_property
    def _steady_best(self) -> list[Placement]:
        """The cuts that are best at the steady rates of some interval, or at the mean rates."""
        starts_s = self._link.edges_s[:-1]
        rates_bps = [way.rates_at(starts_s) for way in (self._link.up, self._link.down)]
        pairs = np.unique(np.maximum(np.column_stack(rates_bps), _LEAST_BPS), axis=0)
        links = [self._mean, *(self._steady(*pair) for pair in pairs.tolist())]
        best = (self.problem.solve(link).placement for link in links)
        return list({placement.tobytes(): placement for placement in best}.values())

    def _tried(self, placement: Placement) -> Solution:
        return Solution(placement, float(self._by_interval(placement).sum()))

    def _by_interval(self, placement: Placement) -> Floats:
        """What the steps that begin in each interval add to the mean of the objective."""
        quantities = self.problem.quantities(placement)
        exchange = self._exchange(quantities)
        starts_s, shares, up_s, down_s = self._link.transfers(exchange)
        at_peak_s = exchange.up_bits / self._peak.uplink_bps
        at_peak_s += exchange.down_bits / self._peak.downlink_bps
        at_peak = (self._cost.objective(self._peak) @ quantities).item()
        # A radio's α is paid for each bit whatever the rate, so a slower transfer adds only β.
        per_second = 1.0
        if self.problem.options.objective == "energy" and self._shape.radio:
            per_second = self._shape.radio.beta / 1e3
        values = at_peak + per_second * (up_s + down_s - at_peak_s)
        intervals = np.searchsorted(self._link.edges_s[1:-1], starts_s, side="right")
        return np.bincount(intervals, shares * values, len(self._link.edges_s) - 1).astype(float)

    def _price(self, placement: Placement, solution: Solution | None = None) -> Plan:
        quantities = self.problem.quantities(placement)
        plan = self.problem.price(placement, self._equivalent(quantities), solution)
        if unsplit := self.problem.unsplit.get("server"):
            all_server = unsplit.quantities
            all_server_s = float(self._cost.seconds(self._equivalent(all_server)) @ all_server)
            plan = replace(plan, baselines=replace(plan.baselines, all_server_s=all_server_s))
        if steps := self.problem.steps_per_epoch:
            plan = replace(plan, epoch_s=self._link.in_a_row_s(self._exchange(quantities), steps))
        return plan

    def _equivalent(self, quantities: Floats) -> Link:
        """The steady link on which these transfers take their mean time along the rate trace."""
        exchange = self._exchange(quantities)
        transfers = self._link.transfers(exchange)
        up_s = float(transfers.shares @ transfers.up_s)
        down_s = float(transfers.shares @ transfers.down_s)
        return self._steady(
            exchange.up_bits / up_s if up_s else self._mean.uplink_bps,
            exchange.down_bits / down_s if down_s else self._mean.downlink_bps,
        )

    def _exchange(self, quantities: Floats) -> Exchange:
        cost = self._cost
        times_s = cost.seconds(self._mean) * quantities
        on_device = [cost.compute[0], cost.packing[0]]
        return Exchange(
            up_bits=8 * float(quantities[cost.sent[0, UP]]),
            wait_s=float(np.delete(times_s, [*on_device, *cost.sent[0]]).sum()),
            down_bits=8 * float(quantities[cost.sent[0, DOWN]]),
            device_s=float(times_s[on_device].sum()),
        )

    def _steady(self, up_bps: float, down_bps: float) -> Link:
        return Link(float(up_bps), float(down_bps), self._shape.rtt_s, radio=self._shape.radio)
