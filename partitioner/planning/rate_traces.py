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
from partitioner.core.plan import Baselines, Plan, Plans, RateTracePlan, RunnerUp
from partitioner.planning import alternatives
from partitioner.planning.changing_link import ChangingLink, Exchange
from partitioner.planning.cost import DOWN, UP, Floats, Placement
from partitioner.planning.problem import Problem
from partitioner.planning.solvers.question import Candidate, Solution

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
        if problem.cost.micro_batches > 1:
            raise PartitionerError("A trace is priced only without micro-batches. Give a link.")
        self.problem = problem
        self._cost = problem.cost
        self._shape = link
        self._rates = (uplink, downlink)
        self._link = ChangingLink(uplink, downlink, link.downlink_bps / link.uplink_bps)
        up = self._link.up
        down = self._link.down
        self._mean = self._steady(up.mean_bps, down.mean_bps)
        self._peak = self._steady(up.rates_bps.max(), down.rates_bps.max())

    def best(self) -> RateTracePlan:
        """The best fixed cut, and what choosing again in each interval would gain."""
        (solution,), is_proven = self._best_few(1)
        fixed = self._price(solution.candidate, solution if is_proven else None)
        least = self._by_interval(solution.candidate)
        choice = np.zeros(len(least), dtype=int)
        for number, candidate in enumerate(self._steady_best, 1):
            values = self._by_interval(candidate)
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
        best, *others = (self._price(solution.candidate) for solution in solutions)
        return [RunnerUp(plan, alternatives.ties(self.problem, best, plan)) for plan in others]

    def cut_points(self) -> Plans:
        """The price of every cut point along the rate trace."""
        points = self.problem.cut_points(self._mean)
        placements = (self.problem.candidate_of(plan).placement for plan in points)
        return Plans(self._price(self._best_at(placement)) for placement in placements)

    def _best_at(self, placement: Placement) -> Candidate:
        first, *others = self.problem.candidates_at(placement)
        return min(first, *others, key=lambda own: self._tried(own).value) if others else first

    def change_front(self) -> Plans:
        """The plans that no other beats in both latency and change, fastest first."""
        if self.problem.options.objective != "latency":
            by_latency = self.problem.varied(objective="latency")
            return RateTraceProblem(by_latency, self._shape, *self._rates).change_front()
        uncompressed = self._uncompressed and self._price(self._uncompressed)
        return alternatives.change_front(self.problem, self._mean, uncompressed, self._price)

    @cached_property
    def _uncompressed(self) -> Candidate | None:
        """The best fixed cut that uses no calibrated codec, if any is allowed."""
        solutions, _ = self._best_few(1, compressing=False)
        return solutions[0].candidate if solutions else None

    def pareto_front(self) -> Plans:
        """The cuts tried that no other beats in both latency and energy, fastest first."""
        candidates = [solution.candidate for solution in self._best_few(_MOST_LISTED_CUTS)[0]]
        steady = alternatives.front_of(self.problem, self._mean)
        candidates += map(self.problem.candidate_of, steady)
        points = []
        for candidate in candidates:
            quantities = self.problem.quantities(candidate)
            link = self._equivalent(quantities)
            total_s = float(self._cost.seconds(link) @ quantities)
            energy_j = float(self._cost.joules(link) @ quantities)
            points.append((total_s, energy_j, candidate))
        front = []
        least_j = np.inf
        for _, energy_j, candidate in sorted(points, key=lambda point: point[:2]):
            if energy_j < least_j:
                least_j = energy_j
                front.append(self._price(candidate))
        return Plans(front)

    def _best_few(self, count: int, *, compressing: bool = True) -> tuple[list[Solution], bool]:
        """The `count` best cuts, and whether they are proven to be."""
        search = self.problem.search
        known = self._steady_best if search.cut_list else self._steady_best + self._sampled
        candidates = {own.key: own for own in known if compressing or own.choice is None}
        found = sorted(map(self._tried, candidates.values()), key=lambda own: own.value)
        if not search.cut_list:
            return found[:count], False
        listed = search.listed if compressing else search.listed_uncompressed
        at_peak = listed(search.question(self._peak, excluded=candidates))
        for bound in itertools.islice(at_peak, _MOST_LISTED_CUTS):
            if len(found) >= count and bound.value >= found[count - 1].value:
                return found[:count], True
            bisect.insort(found, self._tried(bound.candidate), key=lambda own: own.value)
        return found[:count], next(at_peak, None) is None

    @cached_property
    def _sampled(self) -> list[Candidate]:
        """What to try where cuts cannot be listed: allowed cut points, and every allowed choice."""
        problem = self.problem
        points = problem.cut_points(self._mean, 1 + self._cost.node_count // _SAMPLED_CUT_POINTS)
        placements = (problem.candidate_of(own).placement for own in points if not own.violations)
        question = problem.search.question(self._mean)
        coded = problem.calibrated.ranked(question) if problem.calibrated else ()
        return [*map(Candidate, placements), *(solution.candidate for solution in coded)]

    @cached_property
    def _steady_best(self) -> list[Candidate]:
        """The cuts that are best at the steady rates of some interval, or at the mean rates.

        With a calibration, those that are the best uncompressed ones are there too.
        """
        starts_s = self._link.edges_s[:-1]
        rates_bps = [way.rates_at(starts_s) for way in (self._link.up, self._link.down)]
        pairs = np.unique(np.maximum(np.column_stack(rates_bps), _LEAST_BPS), axis=0)
        links = [self._mean, *(self._steady(*pair) for pair in pairs.tolist())]
        best = []
        for link in links:
            best.append(self.problem.solve(link).candidate)
            if self.problem.calibrated and (plain := self.problem.solve_uncompressed(link)):
                best.append(plain.candidate)
        return list({candidate.key: candidate for candidate in best}.values())

    def _tried(self, candidate: Candidate) -> Solution:
        value = float(self._by_interval(candidate).sum())
        return Solution(candidate.placement, value, choice=candidate.choice)

    def _by_interval(self, candidate: Candidate) -> Floats:
        """What the steps that begin in each interval add to the mean of the objective."""
        quantities = self.problem.quantities(candidate)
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

    def _price(self, candidate: Candidate, solution: Solution | None = None) -> Plan:
        quantities = self.problem.quantities(candidate)
        link = self._equivalent(quantities)
        plan = self.problem.price(candidate, link, solution, baselines=self._baselines)
        if steps := self.problem.steps_per_epoch:
            plan = replace(plan, epoch_s=self._link.in_a_row_s(self._exchange(quantities), steps))
        return plan

    @cached_property
    def _baselines(self) -> Baselines:
        """Each along the rate trace, and so the same for every plan."""
        problem = self.problem
        best = self._uncompressed if problem.calibrated else None
        uncompressed = problem.quantities(best) if best else None
        return problem.rivals.every(self._mean, self._equivalent, uncompressed)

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
