"""What each micro-batch's loss is multiplied by, so that their sum is the whole batch's loss."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from partitioner.workloads.microbatches.counts import Count
from partitioner.workloads.microbatches.pools import Term


@dataclass(frozen=True)
class Weighting:
    """The loss is a sum of `terms`. With none, each part weighs its share of the samples."""

    terms: frozenset[Term | Count] = frozenset()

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
        names = sorted(
            term.value if isinstance(term, Term) else "a mean over the labels that count"
            for term in clashing
        )
        return f"the loss adds {' and '.join(names)}, which need different weights"

    def weigh(
        self, bounds: list[int], part: Callable[[int, int], Any]
    ) -> list[tuple[int, int, float]]:
        """The start, end and weight of each part. `part(start, end)` gives its call."""
        size = bounds[-1]
        spans = list(itertools.pairwise(bounds))
        if Term.SUM in self.terms:
            return [(start, end, 1.0) for start, end in spans]
        amounts = [
            [term.of(part(*span)) for span in spans]
            for term in self.terms
            if isinstance(term, Count)
        ]
        if Term.MEAN in self.terms or not amounts:
            amounts.append([float(end - start) for start, end in spans])
        if not all(map(sum, amounts)):
            return [(0, size, 1.0)]
        shares, *others = ([amount / sum(own) for amount in own] for own in amounts)
        if not all(all(map(math.isclose, shares, other)) for other in others):
            return [(0, size, 1.0)]
        # A part in which no label counts has a loss of 0/0, so it joins the next that has one.
        counted = [(end, share) for (_, end), share in zip(spans, shares, strict=True) if share]
        ends = [*(end for end, _ in counted[:-1]), size]
        return list(zip([0, *ends], ends, (share for _, share in counted), strict=False))
