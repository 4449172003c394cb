"""The exact uplinks at which the best cut changes.

This is the method of Eisner and Severance (1976): solve at both ends of a range, and then where
the two answers cost the same. Either a better cut turns up there, or that is the switch point. It
takes two solves for each region.
"""

from typing import NamedTuple

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.core.plan import Plan, Region, Sweep
from partitioner.core.units import format_rate
from partitioner.planning.cost import Floats
from partitioner.planning.problem import Problem
from partitioner.planning.solvers.question import Solution

WIDEST_BPS = (1.0, 1e15)
# Cuts that differ by less than this fraction are equal, as far as rounding can tell.
_EQUAL = 1e-11


class _Answer(NamedTuple):
    """A cut whose objective is the largest of `fixed + per_rate / uplink`, over their rows."""

    solution: Solution
    fixed: Floats
    per_rate: Floats

    def value(self, uplink_bps: float) -> float:
        return float((self.fixed + self.per_rate / uplink_bps).max())


def sweep_of(problem: Problem, link: Link, from_bps: float, to_bps: float) -> Sweep:
    """The best cut at each uplink. `link` gives the round trip, radio and downlink ratio."""
    if from_bps >= to_bps:
        low = format_rate(from_bps)
        high = format_rate(to_bps)
        raise PartitionerError(f"A sweep must rise, and {low} is not below {high}.")
    if problem.options.deadline_s is not None:
        raise PartitionerError("A sweep takes no deadline: at low rates nothing may meet it.")
    cost = problem.cost
    if cost.micro_batches > 1:
        raise PartitionerError(
            "Switch points are found only without micro-batches. Plan at each link in turn."
        )
    if problem.options.clients > 1 and not cost.steps_may_overlap:
        raise PartitionerError(
            "For a model that keeps state, switch points are found only for one client. Plan at "
            "each link in turn."
        )
    # Every weight is linear in 1 / uplink, so two rates give its two terms.
    fixed = problem.cost.objective(link.at(1e200))
    fixed[fixed < 1e-150] = 0
    per_rate = problem.cost.objective(link.at(1.0)) - fixed

    def answer(uplink_bps: float) -> _Answer:
        solution = problem.solve(link.at(uplink_bps))
        quantities = problem.search.quantities(solution)
        return _Answer(solution, fixed @ quantities, per_rate @ quantities)

    starts = [(from_bps, answer(from_bps))]
    low_bps = from_bps
    pending = [(to_bps, answer(to_bps))]
    while pending:
        start_bps, slow = starts[-1]
        high_bps, fast = pending[-1]
        if slow.value(high_bps) <= fast.value(high_bps) * (1 + _EQUAL):
            low_bps, _ = pending.pop()
            continue
        switch_bps = min(max(_meeting_bps(slow, fast), low_bps), high_bps)
        between = answer(switch_bps)
        best_so_far = min(slow.value(switch_bps), fast.value(switch_bps))
        if between.value(switch_bps) * (1 + _EQUAL) < best_so_far:
            pending.append((switch_bps, between))
            continue
        if switch_bps <= start_bps * (1 + _EQUAL):
            switch_bps, _ = starts.pop()
        starts.append((switch_bps, fast))
        low_bps, _ = pending.pop()

    regions = []
    ends_bps = [*(start_bps for start_bps, _ in starts[1:]), to_bps]
    for (start_bps, found), end_bps in zip(starts, ends_bps, strict=True):
        plan = problem.price(found.solution.candidate, link.at(start_bps), found.solution)
        regions.append(Region(start_bps, end_bps, plan.cut, plan.device_nodes, plan))
    return Sweep(tuple(regions))


def _meeting_bps(slow: _Answer, fast: _Answer) -> float:
    """Where `fast`, the better cut at high rates, catches up with `slow`."""
    if len(slow.fixed) > 1:
        # A pipeline: the link of one is as slow as the machines of the other.
        saved = slow.fixed.max()
        extra = fast.per_rate.max()
    else:
        saved = slow.fixed[0] - fast.fixed[0]
        extra = fast.per_rate[0] - slow.per_rate[0]
    return float(extra / saved) if saved > 0 else 0.0


def holding_range(problem: Problem, plan: Plan) -> tuple[float, float]:
    """The uplinks between which the optimum `plan` stays one; 0 and infinity mean no bound.

    As in a sweep, the downlink stays the same multiple of the uplink.
    """
    link = plan.link
    quantities = problem.quantities(problem.candidate_of(plan))

    def holds(region: Region, uplink_bps: float) -> bool:
        weights = problem.cost.objective(link.at(uplink_bps))
        best = weights @ problem.quantities(problem.candidate_of(region.plan))
        return bool((weights @ quantities).max() <= best.max() * (1 + 1e-9))

    ends = []
    for far_bps, unbounded in zip(WIDEST_BPS, (0.0, float("inf")), strict=True):
        low_bps, high_bps = sorted((link.uplink_bps, far_bps))
        regions = sweep_of(problem, link, low_bps, high_bps * (1 + 1e-9)).regions
        spans = [(r, r.from_bps, r.to_bps) for r in regions]
        if not unbounded:
            spans = [(region, end, start) for region, start, end in reversed(spans)]
        ends.append(next((near for r, near, far in spans if not holds(r, far)), unbounded))
    return ends[0], ends[1]
