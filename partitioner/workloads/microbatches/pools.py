"""Following values that are pooled over the samples of a batch.

Micro-batches give the whole batch's loss only if that is a weighted sum of theirs. So a value that
depends on several samples must be a sum or a mean over them, and from there on may only be added
up and multiplied by constants. Each such value has a `Pool`, which says how its terms grow with the
batch, or why it is no such sum:

    errors.sum()                    {SUM}
    errors.sum() / len(errors)      {MEAN}
    errors.mean() + penalty         {MEAN, CONSTANT}
    errors.mean().sqrt()            tangled
"""

import enum
import math
from collections.abc import Iterable
from dataclasses import dataclass

from partitioner.workloads.microbatches.counts import Count


class Term(enum.Enum):
    SUM = "a sum over the samples"
    MEAN = "a mean over the samples"
    CONSTANT = "a term that depends on no sample"


@dataclass(frozen=True)
class Pool:
    """`origin` says where samples first met. `tangle` says why the value is no sum of `terms`."""

    origin: str
    terms: frozenset[Term | Count] = frozenset()
    tangle: str | None = None

    def tangled(self, how: str) -> "Pool":
        """The first cause is the one to tell."""
        return self if self.tangle else Pool(self.origin, tangle=how)

    def with_term(self, term: Term) -> "Pool":
        """After one more is added."""
        return Pool(self.origin, self.terms | {term}, self.tangle)

    def scaled(self, growth: float, batch_growth: float) -> "Pool | None":
        """After a factor that grows so much when the batch does. None if no term describes that."""
        if self.terms == {Term.SUM} and math.isclose(growth * batch_growth, 1):
            return Pool(self.origin, frozenset({Term.MEAN}))
        if self.terms == {Term.MEAN} and math.isclose(growth, batch_growth):
            return Pool(self.origin, frozenset({Term.SUM}))
        return None


def added(pools: Iterable[Pool]) -> Pool:
    """The pool of a sum of pooled values."""
    first, *others = pools
    tangled = next((pool for pool in (first, *others) if pool.tangle), None)
    return tangled or Pool(first.origin, first.terms.union(*(pool.terms for pool in others)))
