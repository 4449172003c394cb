"""Choosing among the solvers, each of which is exact where it is used."""

import heapq
from collections.abc import Collection, Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from partitioner.core.calibration import Calibration
from partitioner.core.cuts import Flags
from partitioner.core.link import Link
from partitioner.planning.calibrated import Calibrated
from partitioner.planning.constraints import Constraints
from partitioner.planning.cost import Floats, Placement
from partitioner.planning.solvers.enumeration import CutList, list_cuts
from partitioner.planning.solvers.question import Question, Solution
from partitioner.planning.solvers.reductions import Reductions
from partitioner.planning.solvers.u_enumeration import PairList, list_pairs

if TYPE_CHECKING:
    from partitioner.planning.solvers.branch_and_bound import BranchAndBound


class Search:
    """Finds the best placement under one set of rules, and keeps what serves other links too."""

    def __init__(self, rules: Constraints, calibration: Calibration | None = None) -> None:
        self.calibrated = None if calibration is None else Calibrated(rules, calibration)
        self.rules = rules
        self.cost = rules.cost
        self._reductions = Reductions(rules)
        self._judge = lru_cache(maxsize=256)(self._judge_uncached)

    def question(self, link: Link, excluded: Collection[bytes | int] = ()) -> Question:
        """The question that the options ask at `link`."""
        limits = [(weights, most) for weights, most, _ in self.rules.limits(link)]
        return Question(self.cost.objective(link), limits, excluded)

    def best(self, question: Question) -> Solution | None:
        """The optimum, or None if nothing is allowed."""
        return self.best_beside(self.best_uncompressed(question), question)

    def best_beside(self, plain: Solution | None, question: Question) -> Solution | None:
        """The better of the uncompressed optimum `plain` and the best choice. At a tie, `plain`."""
        coded = next(self.calibrated.ranked(question), None) if self.calibrated else None
        if plain is None or coded is None:
            return plain or coded
        if plain.value <= coded.value:
            return plain
        # An uncompressed cut that the search has not found may still be better, within its gap.
        gap = max(0.0, 1 - plain.value * (1 - plain.gap) / coded.value) if plain.gap else 0.0
        return coded._replace(gap=gap, status=plain.status if gap else "optimal")

    def best_uncompressed(self, question: Question) -> Solution | None:
        """The optimum without the calibration."""
        if not self.cut_list:
            return self._branching.best(question)
        return next(self.listed_uncompressed(question), None)

    def listed(self, question: Question) -> Iterator[Solution]:
        """Every allowed placement of `cut_list`, and every allowed choice, best first."""
        coded = self.calibrated.ranked(question) if self.calibrated else ()
        return heapq.merge(self.listed_uncompressed(question), coded, key=lambda own: own.value)

    def listed_uncompressed(self, question: Question) -> Iterator[Solution]:
        """Every allowed placement of `cut_list`, best first."""
        assert self.cut_list
        for placement in self.cut_list.ranked(question.objective, question.limits):
            if solution := self._offer(placement, question):
                yield solution

    def quantities(self, solution: Solution) -> Floats:
        """What a solution that this search gave adds up to."""
        if self.calibrated and solution.choice is not None:
            return self.calibrated.priced[solution.choice].quantities
        quantities = self._judge(solution.placement.tobytes())
        assert quantities is not None
        return quantities

    @cached_property
    def cut_list(self) -> CutList | PairList | None:
        """Every cut, if there are few, and two stages or a U with micro-batches."""
        if self.cost.last_stage_cost is not None:
            return list_pairs(self.rules)
        if self.cost.hops > 1 or self.cost.topology.is_u_shaped:
            return None
        return list_cuts(self.rules, self._allowed[0].tolist())

    @cached_property
    def _branching(self) -> "BranchAndBound":
        # It needs scipy, which takes longer to import than most plans take to find.
        from partitioner.planning.solvers.branch_and_bound import BranchAndBound

        return BranchAndBound(self._reductions, self._allowed, self._offer)

    @cached_property
    def _allowed(self) -> Flags:
        return self._reductions.by_memory()

    def _judge_uncached(self, key: bytes) -> Floats | None:
        placement = np.frombuffer(key, dtype=np.int8)
        if self.rules.is_cut(placement) and not self.rules.broken(placement):
            return self.cost.quantities(placement)
        return None

    def _offer(self, placement: Placement, question: Question) -> Solution | None:
        """Every solver's result passes this one exact check."""
        key = placement.tobytes()
        quantities = None if key in question.excluded else self._judge(key)
        if quantities is None or not question.allows(quantities):
            return None
        return Solution(placement, max((question.objective @ quantities).tolist()))
