"""The best placement in a graph with too many cuts to list, by branch and bound.

A minimum cut solves one row of weights with no limits. Mostly that is the whole question. Where it
is not, it is a bound: the graph is divided at a middle node until a part is either ruled out or
small enough for an integer program.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from partitioner.core.cuts import Flags
from partitioner.core.errors import PartitionerError
from partitioner.planning.cost import Placement
from partitioner.planning.solvers.mincut import TOLERANCE, Network
from partitioner.planning.solvers.question import Question, Solution
from partitioner.planning.solvers.reductions import Reductions

if TYPE_CHECKING:
    from partitioner.planning.solvers.milp import Milp, Outcome

# An integer program over this many open choices takes a few hundredths of a second.
SMALL_ENOUGH = 150
_STARTING_CUTS = 64
# The check of a proof looks this fraction below it, which is clear of the solver's tolerance.
_CHECK_MARGIN = 1e-5


class BranchAndBound:
    """`offer` checks a placement exactly, and gives its value if it is allowed."""

    def __init__(
        self,
        reductions: Reductions,
        allowed: Flags,
        offer: Callable[[Placement, Question], Solution | None],
    ) -> None:
        self.reductions = reductions
        self.offer = offer
        self.rules = reductions.rules
        self.cost = reductions.cost
        # Round trips are the same for all placements whose farthest node is equally far.
        positions = np.arange(self.cost.hops + 1)[:, None]
        within = {reach: allowed & (positions <= reach) for reach in range(1, self.cost.hops + 1)}
        self._roots = [(reach, own, Network(self.rules, own)) for reach, own in within.items()]

    def best(self, question: Question) -> Solution | None:
        """The optimum, or None if no placement is allowed."""
        run = _Run(self, question)
        run.consider(self.cost.uniform(0))
        for root in self._roots:
            run.explore(*root)
        if run.best is None:
            if not run.finished:
                raise PartitionerError(
                    "No plan was found within the time limit. Raise --time-limit."
                )
            return None
        gap = max(0.0, 1 - run.bound / run.best.value) if run.best.value else 0.0
        found = run.best._replace(gap=gap if gap > 1e-6 else 0.0)
        return found if run.finished else found._replace(status="time limit")


class _Run:
    """One question's search. `bound` is the least that any part left unproven could cost."""

    def __init__(self, branching: BranchAndBound, question: Question) -> None:
        self._branching = branching
        self._question = question
        self._rules = branching.rules
        self._cost = branching.cost
        self._deadline = time.monotonic() + self._cost.options.time_limit_s
        self._started: set[int] = set()
        self.best: Solution | None = None
        self.bound = math.inf
        self.finished = True

    @property
    def _to_beat(self) -> float:
        return self.best.value if self.best else math.inf

    def consider(self, placement: Placement) -> bool:
        """Keep the placement if it is the best so far. Returns whether it is allowed."""
        found = self._branching.offer(placement, self._question)
        if found and found.value < self._to_beat:
            self.best = found
        return found is not None

    def explore(self, reach: int, allowed: Flags, network: Network) -> None:
        """Search the placements within `allowed`."""
        objective, limits, _ = self._question
        bound = 0.0
        rows = [*((row, None) for row in objective), *limits]
        # A minimum cut cannot tell the two ends of a U apart, so it bounds nothing if they differ.
        for row, most in rows if self._cost.last_stage_cost is None else ():
            placement = network.minimum(row, self._to_beat if most is None else most)
            if placement is None or (
                self.consider(placement) and most is None and len(objective) == 1
            ):
                return None
            least = float(row @ self._cost.quantities(placement))
            bound = max(bound, least) if most is None else bound
            if most is not None and least > most * (1 + 2 * TOLERANCE):
                return None
        if reach not in self._started:
            self._started.add(reach)
            for placement in self._starting_points(reach):
                self.consider(placement)
        if bound >= self._to_beat * (1 - TOLERANCE):
            return None
        if time.monotonic() >= self._deadline:
            self.bound = min(self.bound, bound)
            self.finished = False
            return None
        reductions = self._branching.reductions
        allowed = reductions.by_limits(
            allowed, limits + [(row, self._to_beat) for row in objective]
        )
        if not allowed.any(axis=0).all():
            return None
        is_small = allowed.sum() - self._cost.node_count <= SMALL_ENOUGH
        if is_small or not (parts := reductions.halves(allowed)):
            return self._solve_milp(reach, allowed, bound)
        for part in parts:
            self.explore(reach, part, Network(self._rules, part))
        return None

    def _starting_points(self, reach: int) -> Iterator[Placement]:
        placement = self._cost.uniform(reach)
        points = self._cost.graph.cut_points
        placement[self._rules.last_stage] = 0
        yield placement.copy()
        for index, point in enumerate(points):
            placement[list(point.added)] = 0
            if index % (1 + len(points) // _STARTING_CUTS) == 0:
                yield placement.copy()

    def _solve_milp(self, reach: int, allowed: Flags, known_bound: float) -> None:
        from partitioner.planning.solvers.milp import Milp

        objective, limits, excluded = self._question
        cost = self._cost
        everything = cost.crossing_cost.sum(axis=(0, 1, 2)) + cost.hop_cost.sum(axis=0)
        everything += cost.node_cost.sum(axis=(0, 1))
        if cost.last_stage_cost is not None:
            everything += cost.last_stage_cost.sum(axis=0)
        scale = min(self._to_beat, float((objective @ everything).max())) or 1.0
        affordable = self._branching.reductions.by_limits(
            allowed, [(row, scale) for row in objective]
        )
        milp = Milp(self._rules, affordable, reach, objective, scale, limits)
        for key in (key for key in excluded if isinstance(key, bytes)):
            milp.exclude(np.frombuffer(key, dtype=np.int8))
        _, bound, finished = self._solve_checked(milp)
        if finished and 0 < self._to_beat < scale / 100:
            # The solver's tolerances are relative to the scale, which was far too large.
            return self._solve_milp(reach, allowed, known_bound)
        self.bound = min(self.bound, max(bound, known_bound))
        self.finished &= finished
        return None

    def _solve_checked(self, milp: "Milp") -> "Outcome":
        """Solve, and then search once more for what the answer claims to have ruled out.

        Releases of HiGHS have called a wrong answer optimal, or a feasible integer program
        infeasible: some with its presolve, and others without. So the second search takes the other
        way. A large one is not checked, since that would take several times as long as its proof.
        """
        first = self._solve_until_allowed(milp, math.inf, presolve=True)
        if not (milp.is_small and first.finished and first.bound > 0):
            return first
        ruled_out = first.bound * (1 - _CHECK_MARGIN)
        second = self._solve_until_allowed(milp, ruled_out, presolve=False)
        return first if second.placement is None else second

    def _solve_until_allowed(self, milp: "Milp", most: float, *, presolve: bool) -> "Outcome":
        while True:
            outcome = milp.solve(self._deadline - time.monotonic(), most, presolve=presolve)
            placement = outcome.placement
            if placement is None or self.consider(placement) or not outcome.finished:
                return outcome
            # Memory enters one moment at a time, and the solver's tolerance can pass a limit.
            milp.exclude(placement)
            if self._cost.options.memory_limit_bytes is not None:
                milp.limit_memory(int(self._rules.device_use(placement).argmax()))
