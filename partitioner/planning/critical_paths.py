"""The time of a schedule as the largest of a few sums, which is a form that the solvers take.

A step ends when its longest chain of turns does, where each turn waits for the one before it on
its micro-batch or on its resource. Micro-batches take equally long, except that all after the first
add to gradients, and the last one updates. So a longest chain spends all the micro-batches in
between on one leg, and it is enough to follow the first, the second and the last:

    leg 0   x . . . . .
    leg 1   x x x x x x
    leg 2   . . . . . x
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from partitioner.core.cuts import Indices
from partitioner.core.schedule import Resource, turns

# What a leg takes in every micro-batch, what it adds in all but the first, and in the last.
EVERY = 0
LATER = 1
LAST = 2


class Paths(NamedTuple):
    """How often each chain has each duration, as `[chain, kind, leg]`, and its one-way delays."""

    counts: Indices
    delays: Indices


@lru_cache(maxsize=256)
def critical_paths(micro_batches: int, calls: int) -> Paths:
    """Every chain that can be the longest."""
    followed = min(micro_batches, 3)
    schedule = turns(followed, calls)
    leg_count = schedule[-1].leg + 1
    # A chain is a row of its counts, and then its delays.
    unit = np.eye(3 * leg_count + 1, dtype=np.intp)
    nothing = np.zeros((1, len(unit)), dtype=np.intp)
    until_ready = [nothing] * followed
    until_free: dict[Resource, Indices] = {}
    for resource, leg, micro_batch in schedule:
        every, later, last = unit[leg:-1:leg_count]
        waited_for = until_free.get(resource, nothing)
        if micro_batch == 2:
            waited_for = waited_for + (micro_batches - followed) * (every + later)
        chains = _not_within_another(np.vstack([until_ready[micro_batch], waited_for])) + every
        if micro_batch > 0:
            chains += later
        if micro_batch == followed - 1:
            chains += last
        until_free[resource] = chains
        is_on_link = resource in ("uplink", "downlink")
        until_ready[micro_batch] = chains + unit[-1] if is_on_link else chains
    chains = until_ready[-1]
    return Paths(chains[:, :-1].reshape(-1, 3, leg_count), chains[:, -1])


def _not_within_another(chains: Indices) -> Indices:
    distinct: Indices = np.unique(chains, axis=0)
    holders = (distinct[:, None] <= distinct[None]).all(axis=2).sum(axis=1)
    longest: Indices = distinct[holders == 1]
    return longest
