"""From what each call showed to a change with its interval and its bound. No torch here.

A planner takes the fastest of many choices that seem to keep within a budget, so it would favour
those that were lucky. Counting changed answers is no help: 250 samples at a change of 1% show
between 0 and 6. But scores tell more than answers do. Each answer has a *reach*: how many times as
large its scores' error would have to be to change it.

    unsplit scores   5.0  4.0      a lead of 1.0
    compressed       4.9  4.1      a lead of 0.8, so the reach is 1.0 / 0.2 = 5

An answer has changed if its reach is at most 1. Small leads are spread about evenly, so ten times
as many answers have a reach under 10 as under 1. Counting those gives ten times the evidence.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

from partitioner.core.calibration import CHANCE_TO_SHOW, Change

Floats = NDArray[np.float64]

# The bound on answers goes by the nearest tenth of them, or by this many if that is fewer.
_NEAREST_SHARE = 0.1
_MOST_NEAREST = 100
# A rough estimate goes by at least this many.
_FEWEST_NEAREST = 6
_CONFIDENCE_FOR_ANSWERS = 0.95
# Fewer answers are gone by if they show this surely that the spread is not even.
_CONFIDENCE_FOR_CROWDS = 0.99
# Means have only their own spread to go by, so luck is given less room.
_CONFIDENCE_FOR_MEANS = 0.99
# The bound of a codec that rounds is above 0, even if no change was seen.
_LEAST_BOUND = 1e-9


def change_of_answers(reaches: Sequence[Floats]) -> Change:
    """`reaches` has an array for each call."""
    every = np.sort(np.concatenate(reaches))
    measured = float((every <= 1).mean())
    count = _effective_count([own <= 1 for own in reaches])
    low = _share_quantile(measured * count, count, 0.025) if measured else 0.0
    high = _share_quantile(measured * count + 1, count, 0.975)

    def reach_of(part: float) -> float:
        return float(every[math.ceil(part * len(every)) - 1])

    tenth = reach_of(_NEAREST_SHARE)
    independent = _effective_count([own <= tenth for own in reaches])
    share = min(_NEAREST_SHARE, _MOST_NEAREST / independent)

    def limit(part: float, probability: float) -> float:
        """A limit on the change, going by that part of the answers which is nearest."""
        within = _share_quantile(part * independent, independent, probability)
        return within / max(1, reach_of(part))

    if 1 < reach_of(share) < math.inf:
        even = limit(share, _CONFIDENCE_FOR_ANSWERS)
        # A few samples with a far larger error than the rest crowd the nearest reaches.
        crowded = (
            share / k for k in (2, 4, 8) if limit(share / k, 1 - _CONFIDENCE_FOR_CROWDS) > even
        )
        bound = max([even, *(limit(part, _CONFIDENCE_FOR_ANSWERS) for part in crowded)])
    else:
        # Many answers changed, or they have no scores. Either way only the count can tell.
        bound = _share_quantile(measured * count + 1, count, CHANCE_TO_SHOW)
    return Change(measured, low, high, max(float(bound), measured, _LEAST_BOUND))


def rough_change_of_answers(reaches: Sequence[Floats]) -> float:
    """An estimate from a few samples, for choosing what to measure."""
    every = np.sort(np.concatenate(reaches))
    count = min(len(every), max(_FEWEST_NEAREST, int(_NEAREST_SHARE * len(every))))
    return max(float(count / len(every) / max(1, every[count - 1])), float((every <= 1).mean()))


def change_of_means(values: Sequence[Floats], *, jumps: bool = False) -> Change:
    """`values` has an array for each call, with that call's value once for each of its samples.

    A value that `jumps`, as accuracy does, may have done so in no call, and then shows no spread.
    So it also gets the margin of a count in which nothing was seen.
    """
    mean, error = _mean_and_error(values)

    def margin(confidence: float, confidence_of_count: float) -> float:
        unseen = _share_quantile(1, sum(map(len, values)), confidence_of_count) if jumps else 0
        return math.hypot(_student(len(values), confidence) * error, unseen)

    half = margin(0.975, 0.975)
    # A clear rise counts as a drop does. Otherwise a loss, given as the metric, would pass all.
    size = -mean if mean + half < 0 else mean
    bound = size + margin(_CONFIDENCE_FOR_MEANS, CHANCE_TO_SHOW)
    return Change(mean, mean - half, mean + half, max(bound, _LEAST_BOUND))


def ratio_interval(parts: Sequence[float], wholes: Sequence[float]) -> tuple[float, float, float]:
    """The sum of the `parts` over that of the `wholes`, and the ends of its 95% interval."""
    ratio, error = _ratio_and_error(np.array(parts, float), np.array(wholes, float))
    half = _student(len(parts), 0.975) * error
    return ratio, max(0.0, ratio - half), ratio + half


def _mean_and_error(groups: Sequence[NDArray[np.generic]]) -> tuple[float, float]:
    """The values within one call may all lean one way, so the spread is that between calls."""
    sums = np.array([own.sum() for own in groups], float)
    return _ratio_and_error(sums, np.array(list(map(len, groups)), float))


def _ratio_and_error(parts: Floats, wholes: Floats) -> tuple[float, float]:
    ratio = parts.sum() / wholes.sum()
    variance = np.square(parts - ratio * wholes).sum() * len(parts) / max(1, len(parts) - 1)
    return float(ratio), float(np.sqrt(variance) / wholes.sum())


def _effective_count(flags: Sequence[NDArray[np.bool_]]) -> float:
    """How many independent answers would tell as much as these (Korn and Graubard, 1998)."""
    count = sum(map(len, flags))
    share, error = _mean_and_error(flags)
    if count == len(flags) or not error:
        return count
    return min(count, max(len(flags), share * (1 - share) / error**2))


def _share_quantile(rank: float, count: float, probability: float) -> float:
    """A quantile of the share that lies below the `rank`-th least of `count` values."""
    if rank > count:
        return 1.0
    return float(special.betaincinv(rank, count - rank + 1, probability))


def _student(count: int, probability: float) -> float:
    return float(special.stdtrit(max(1, count - 1), probability))
