"""Cuts other than the best: the runners-up, and the trades of latency against energy or change."""

from collections.abc import Callable

import numpy as np

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.core.plan import Plan, Plans, RunnerUp
from partitioner.planning.blame import why_infeasible
from partitioner.planning.cost import Floats
from partitioner.planning.problem import Problem
from partitioner.planning.solvers.question import Candidate, Question, Solution

_STANDARD_ERRORS = 2
# The standard error of a median is this many times a mean's, for normal noise.
_MEDIAN_FACTOR = 1.2533


def runners_up(problem: Problem, plan: Plan, count: int) -> list[RunnerUp]:
    """The `count` best cuts other than `plan`, and whether each ties with it within the noise."""
    link = plan.link
    excluded = {problem.candidate_of(plan).key}
    found = []
    for _ in range(count):
        solution = problem.search.best(problem.search.question(link, excluded))
        if solution is None:
            break
        excluded.add(solution.candidate.key)
        other = _alternative(problem, solution, link)
        found.append(RunnerUp(other, ties(problem, plan, other)))
    return found


def _alternative(problem: Problem, solution: Solution, link: Link) -> Plan:
    """The plan's status is `priced`, since better cuts were ruled out, or else `time limit`."""
    stopped = solution if solution.status == "time limit" else None
    return problem.price(solution.candidate, link, stopped)


def ties(problem: Problem, plan: Plan, other: Plan) -> bool | None:
    """Whether two plans differ by no more than the noise; None with no samples to judge it by."""
    differences = _sampled_values(problem, other) - _sampled_values(problem, plan)
    if len(differences) < 2:
        return None
    error = _MEDIAN_FACTOR * differences.std(ddof=1) / np.sqrt(len(differences))
    return bool(abs(other.value - plan.value) <= _STANDARD_ERRORS * error)


def _sampled_values(problem: Problem, plan: Plan) -> Floats:
    """The objective with each machine's times taken from one of its sampled steps in turn."""
    candidate = problem.candidate_of(plan)
    placement = candidate.placement
    cost = problem.cost
    sampled = {}
    for position, timings in enumerate(cost.timings):
        count = max(len(timing.forward_samples_s) for timing in timings if timing)
        if count:
            placed = (t for t, own in zip(timings, placement == position, strict=True) if t and own)
            sampled[position] = sum(
                (np.array(t.samples_s) - t.total_s for t in placed), np.zeros(count)
            )
    count = min(map(len, sampled.values()), default=0)
    quantities = np.tile(problem.quantities(candidate), (count, 1))
    for position, deviations_s in sampled.items():
        # Reversed on the server, so that one profile on both sides does not cancel its own noise.
        in_turn_s = deviations_s[:count][:: -1 if position else 1]
        # The noise is shared out as the machine's work is.
        work = cost.node_cost[position, placement == position].sum(axis=0)
        if work_s := work[cost.compute[position]]:
            quantities += np.outer(cost.micro_batches * in_turn_s, work / work_s)
    values: Floats = (quantities @ cost.objective(plan.link).T).max(axis=1)
    return values


def front_of(problem: Problem, link: Link, resolution: float = 0.0) -> Plans:
    """Every cut that no other beats in both latency and energy, fastest first.

    With a `resolution`, cuts closer in latency than that fraction of the whole span are skipped.
    """
    problem = problem.varied(objective="latency", clients=1)
    seconds = problem.cost.seconds(link)
    joules = problem.cost.joules(link)
    fastest = problem.solve(link)
    limits = problem.search.question(link).limits
    front: list[Plan] = []
    limit_s = np.inf
    while True:
        within = [(seconds, limit_s)] if front else []
        solution = problem.search.best(Question(joules[None], limits + within)) or fastest
        plan = _alternative(problem, solution, link)
        if front and (plan.energy_j or 0) <= (front[-1].energy_j or 0) * (1 + 1e-12):
            front.pop()
        front.append(plan)
        if plan.total_s <= fastest.value * (1 + 1e-9):
            return Plans(reversed(front))
        spacing_s = max(resolution * (front[0].total_s - fastest.value), plan.total_s * 1e-9)
        limit_s = max(plan.total_s - spacing_s, fastest.value * (1 + 1e-12))


def change_front(
    problem: Problem, link: Link, uncompressed: Plan | None, price: Callable[[Candidate], Plan]
) -> Plans:
    """Every plan that no other beats in both latency and the bound on its change, fastest first.

    Those over the budget are there too, each with that as its violation.
    """
    if problem.calibrated is None:
        raise PartitionerError("Latency against change needs a calibration. Pass one.")
    plans = [uncompressed] if uncompressed else []
    plans += map(price, problem.calibrated.at_any_change(problem.search.question(link)))
    if not plans:
        raise PartitionerError(why_infeasible(problem.search, link))

    def bound(plan: Plan) -> float:
        return plan.compression.change.bound if plan.compression else 0.0

    front: list[Plan] = []
    for plan in sorted(plans, key=lambda plan: (plan.total_s, bound(plan))):
        if not front or bound(plan) < bound(front[-1]):
            front.append(plan)
    return Plans(front)


def change_front_at(problem: Problem, link: Link) -> Plans:
    """The `change_front` at a steady link."""
    problem = problem.varied(objective="latency", clients=1)
    uncompressed = problem.uncompressed_plan(link)
    return change_front(problem, link, uncompressed, lambda own: problem.price(own, link))
