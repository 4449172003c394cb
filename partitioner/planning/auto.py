"""Choosing the batch size and the count of micro-batches, where the options leave them `auto`.

Each size and count is a problem of its own, with an exact optimum. Among counts, every divisor of
the batch is solved. Among sizes, that would be too slow. But between two measured sizes a cut's
time for each sample only falls or only rises, so its best size is a measured one, or the last that
keeps to the deadline and the memory limit. The span between two sizes is halved to find those, and
is dropped once no cut that is allowed at its start could win at its end.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from partitioner.core.calibration import Calibration
from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.core.options import AUTO, Options
from partitioner.core.plan import Plan, Plans
from partitioner.core.schedule import MOST_MICRO_BATCHES
from partitioner.planning.batches import Batches, why_not_divisible
from partitioner.planning.problem import Problem
from partitioner.planning.solvers.question import Solution

Names = str | Sequence[str] | None
# When the batch size is open too, the counts above this one are only the powers of two.
_EVERY_COUNT_UP_TO = 16
# A later size or count must be better by more than rounding, so at a tie the smaller one wins.
_CLEARLY_BETTER = 1 - 1e-9


class _Found(NamedTuple):
    """The best of one problem. `value` is the objective for each sample."""

    problem: Problem
    solution: Solution
    value: float


class Auto:
    """The problems among which `auto` chooses. `notes` say why it uses no micro-batches."""

    def __init__(self, batches: Batches, options: Options, calibration: Calibration | None) -> None:
        self._batches = batches
        self._options = options
        self._sizes = batches.measured_range()
        self.notes: list[str] = []
        if options.batch_size == AUTO:
            self._check_sizes()
            self._counts = self._counts_up_to(self._sizes[-1])
            first_size: int | None = self._counts[0] * self._sizes[0]
        else:
            first_size = options.batch_size
            self._counts = self._divisors_of(first_size or batches.own_size())
        first = replace(options, batch_size=first_size, micro_batches=self._counts[0])
        # That of the smallest size and count, which also checks the profiles and the options.
        self._first = Problem(batches, first, calibration)

    def _check_sizes(self) -> None:
        for machine, profile in self._batches.given.items():
            if not profile.batch_size:
                raise PartitionerError(
                    f"--batch-size auto needs measured batch sizes, and the {machine}'s profile "
                    "does not know its batch. Give a number."
                )
        if not self._sizes:
            held = (f"the {m}'s has {p.batch_sizes}" for m, p in self._batches.given.items())
            raise PartitionerError(
                f"No batch size lies within every profile's: {', and '.join(held)}."
            )
        if reason := self._batches.why_one_size():
            self.notes.append(f"There was only one batch size to choose from. {reason}")

    def _may_divide(self) -> bool:
        reason = self._batches.why_one_size() or why_not_divisible(self._batches.given)
        if reason:
            self.notes.append(f"No micro-batches were considered. {reason}")
        return not reason

    def _divisors_of(self, size: int | None) -> list[int]:
        if not self._may_divide() or size is None:
            return [1]
        counts = (
            count for count in range(2, min(size, MOST_MICRO_BATCHES) + 1) if size % count == 0
        )
        return [1, *(count for count in counts if self._batches.covers(size // count))]

    def _counts_up_to(self, largest: int) -> list[int]:
        if self._options.micro_batches != AUTO:
            return [self._options.micro_batches]
        most = min(largest // self._sizes[0], MOST_MICRO_BATCHES)
        counts = range(1, most + 1) if self._may_divide() else [1]
        return [n for n in counts if n <= _EVERY_COUNT_UP_TO or n.bit_count() == 1]

    def best_problem(self, link: Link, at: Names = None) -> Problem:
        """The problem that has the best plan, or the one to blame if none has any."""
        return self._best_of(self._solve_all(link, at), link, at)

    def plan(self, link: Link, at: Names = None) -> Plan:
        """The best plan or, with `at`, the best for that cut."""
        found = self._solve_all(link, at)
        problem = self._best_of(found, link, at)
        if at is not None:
            return self._as_asked(problem.at(at, link))
        plan = problem.best(link)
        # Another size or count may still hide a better cut, if its search stopped with a gap.
        best = next(own for own in found if own.problem is problem)
        for other in (own for own in found if own.solution.gap and best.value):
            gap = 1 - other.value * (1 - other.solution.gap) / best.value
            if gap > (plan.gap or 0.0):
                plan = replace(plan, gap=gap, status=other.solution.status)
        return self._as_asked(plan)

    def cut_points(self, link: Link) -> Plans:
        """Every cut point, each with its best count."""
        if self._options.batch_size == AUTO:
            raise PartitionerError("To price every cut point, give --batch-size a number.")
        by_cut: dict[object, list[Plan]] = {}
        for count in self._counts:
            for plan in self._first.varied(micro_batches=count).cut_points(link):
                by_cut.setdefault(plan.stages, []).append(plan)
        return Plans(
            self._as_asked(min(plans, key=lambda plan: (bool(plan.violations), plan.value)))
            for plans in by_cut.values()
        )

    def _as_asked(self, plan: Plan) -> Plan:
        return replace(
            plan,
            options=self._options,
            notes=(*plan.notes, *self.notes),
            note_kinds=plan.note_kinds + ("caveat",) * len(self.notes),
        )

    def _best_of(self, found: list[_Found], link: Link, at: Names) -> Problem:
        if not found:
            return self._nearest_miss(link, at)
        least = min(own.value for own in found)
        return next(own.problem for own in found if own.value * _CLEARLY_BETTER <= least)

    def _nearest_miss(self, link: Link, at: Names) -> Problem:
        """Of the smallest batch, the count that comes nearest to the deadline."""
        if self._options.batch_size == AUTO or self._options.deadline_s is None:
            return self._first

        def least_s(problem: Problem) -> float:
            relaxed = problem.varied(objective="latency", clients=1, deadline_s=None)
            solution = relaxed.solve_if_any(link, at)
            return solution.value if solution else math.inf

        return min((self._first.varied(micro_batches=count) for count in self._counts), key=least_s)

    def _solve_all(self, link: Link, at: Names) -> list[_Found]:
        if self._options.batch_size == AUTO:
            return _SizeSearch(self._first, self._batches, link, at).run(self._counts)
        problems = (self._first.varied(micro_batches=count) for count in self._counts)
        return [own for problem in problems if (own := _solve(problem, link, at))]


def _solve(problem: Problem, link: Link, at: Names) -> _Found | None:
    solution = problem.solve_if_any(link, at)
    return solution and _Found(problem, solution, solution.value / (problem.batch_size or 1))


class _SizeSearch:
    """One question's search. A *part* is the size of one micro-batch."""

    def __init__(self, first: Problem, batches: Batches, link: Link, at: Names) -> None:
        self._first = first
        self._batches = batches
        self._link = link
        self._at = at
        self._found: dict[tuple[int, int], _Found | None] = {}

    def run(self, counts: list[int]) -> list[_Found]:
        """Every allowed size that had to be solved, in rising order of count and size."""
        sizes = self._batches.measured_range()
        measured = {size for own in self._batches.given.values() for size in own.batch_sizes}
        spans = []
        for count in counts:
            largest = sizes[-1] // count
            parts = sorted(part for part in {*measured, largest} if sizes[0] <= part <= largest)
            for part in parts:
                self._try(count, part)
            spans += [(count, low, high) for low, high in itertools.pairwise(parts)]
        options = self._first.options
        if options.deadline_s is not None or options.memory_limit_bytes is not None:
            for span in spans:
                self._between(*span)
        return [found for _, found in sorted(self._found.items()) if found]

    def _problem(self, count: int, part: int) -> Problem | None:
        if not (self._batches.covers(part) and self._batches.covers(count * part)):
            return None
        return self._first.varied(batch_size=count * part, micro_batches=count)

    def _try(self, count: int, part: int) -> None:
        if problem := self._problem(count, part):
            self._found[count, part] = _solve(problem, self._link, self._at)

    def _between(self, count: int, low: int, high: int) -> None:
        if high - low > 1 and self._may_win_between(count, low, high):
            middle = (low + high) // 2
            self._try(count, middle)
            self._between(count, low, middle)
            self._between(count, middle, high)

    def _may_win_between(self, count: int, low: int, high: int) -> bool:
        problem = self._problem(count, high)
        if (count, low) not in self._found or problem is None:
            return True
        if (at_low := self._found[count, low]) is None:
            return False
        least = min(own.value for own in self._found.values() if own)
        if at_low.solution.value / (count * (high - 1)) >= least:
            return False
        # Nothing grows faster than the square of the batch, so every cut that is allowed at `low`
        # keeps to these limits at `high`.
        growth = (high / low) ** 2
        options = problem.options
        relaxed = problem.varied(
            deadline_s=options.deadline_s and options.deadline_s * growth,
            memory_limit_bytes=options.memory_limit_bytes
            and math.ceil(options.memory_limit_bytes * growth),
        )
        at_high = _solve(relaxed, self._link, self._at)
        return at_high is None or at_high.value < least * _CLEARLY_BETTER
