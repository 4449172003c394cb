"""What each micro-batch's loss is multiplied by, so that their sum is the whole batch's loss."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from partitioner.workloads.microbatches.counts import Count
from partitioner.workloads.microbatches.pools import Term


@dataclass(frozen=True)
class Weighting:
    """The loss is a sum of `terms`. With none, each part weighs its share of the samples.

    A part in which one of the `needed` counts is zero has a loss of 0/0, as it has for a count
    among the terms. It joins a neighbour.
    """

    terms: frozenset[Term | Count] = frozenset()
    needed: frozenset[Count] = frozenset()

    @property
    def conflict(self) -> str | None:
        """Why no one weight suits all the terms.

        A classifier's cross-entropy goes with other means, because it counts every sample. For the
        rare batch in which it does not, `weigh` gives one part.
        """
        varying = self.terms - {Term.CONSTANT}
        if Term.SUM in self.terms:
            clashing = self.terms
        else:
            are_means = all(not isinstance(t, Count) or t.is_usually_all for t in varying)
            clashing = frozenset() if are_means else varying
        if len(clashing) < 2:
            return None
        names = sorted(term.value for term in clashing if isinstance(term, Term))
        if counts := sum(isinstance(term, Count) for term in clashing):
            names.append(
                "a mean over the labels that count" if counts == 1 else "means over labels"
            )
        return f"the loss adds {' and '.join(names)}, which need different weights"

    def weigh(
        self, bounds: list[int], part: Callable[[int, int], Any]
    ) -> list[tuple[int, int, float]]:
        """The start, end and weight of each part. `part(start, end)` gives its call."""
        counts = [term for term in self.terms if isinstance(term, Count)]
        of = functools.cache(lambda count, start, end: count.of(part(start, end)))
        size = bounds[-1]
        ends = [
            end
            for start, end in itertools.pairwise(bounds)
            if all(of(count, start, end) for count in (*counts, *self.needed))
        ]
        spans = list(itertools.pairwise([0, *ends[:-1], size]))
        if Term.SUM in self.terms or len(spans) == 1:
            return [(start, end, 1.0) for start, end in spans]
        amounts = [[of(count, *span) for span in spans] for count in counts]
        if Term.MEAN in self.terms or not amounts:
            amounts.append([end - start for start, end in spans])
        shares, *others = ([amount / sum(own) for amount in own] for own in amounts)
        if not all(all(map(math.isclose, shares, other)) for other in others):
            return [(0, size, 1.0)]
        return [(*span, share) for span, share in zip(spans, shares, strict=True)]
