"""When to stop warming up and sampling, and what the samples say. No torch here."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Warm-up ends once this many steps in a row fail to beat the best before them by `IMPROVEMENT`.
PATIENCE = 2
IMPROVEMENT = 0.03
MOST_WARMUP_STEPS = 100
# Sampling ends once the median step is known to about this fraction.
TARGET_ERROR = 0.005
FEWEST_SAMPLES = 3
USUAL_SAMPLES = 10
MOST_SAMPLES = 100


def has_settled(steps_s: Sequence[float]) -> bool:
    """Whether step times have stopped falling."""
    earlier_s = steps_s[:-PATIENCE]
    latest_s = steps_s[-PATIENCE:]
    return bool(earlier_s) and min(latest_s) >= (1 - IMPROVEMENT) * min(earlier_s)


def spread(samples_s: Sequence[float] | Floats) -> float:
    """The interquartile range, over the median."""
    low, median, high = np.percentile(samples_s, [25, 50, 75])
    return float((high - low) / median) if median else 0.0


def median_error(spread: float, count: int) -> float:
    """The standard error of the median of `count` samples with that spread, for normal noise."""
    return float(0.93 * spread / np.sqrt(count))


def has_enough(steps_s: Sequence[float], *, out_of_time: bool) -> bool:
    """Whether sampling can stop."""
    if out_of_time or len(steps_s) >= MOST_SAMPLES:
        return len(steps_s) >= FEWEST_SAMPLES
    return (
        len(steps_s) >= USUAL_SAMPLES
        and median_error(spread(steps_s), len(steps_s)) <= TARGET_ERROR
    )


def drift(steps_s: Sequence[float]) -> float:
    """How much slower the last third of the steps was than the first."""
    third = max(1, len(steps_s) // 3)
    first_s = np.median(steps_s[:third])
    return float(np.median(steps_s[-third:]) / first_s - 1) if first_s else 0.0


def typical(samples_s: Floats) -> Floats:
    """Each column's median, scaled so that they add up to the median step.

    Noise only ever adds time, so medians alone add up to less than a step takes.
    """
    medians_s: Floats = np.median(samples_s, axis=0)
    if medians_s.any():
        medians_s *= np.median(samples_s.reshape(len(samples_s), -1).sum(axis=1)) / medians_s.sum()
    return medians_s
