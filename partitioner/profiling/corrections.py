"""Correcting node times for the probes, and for running only a head or a tail. No torch here.

A half keeps more of its weights in cache than the whole model does, and has fixed costs of its
own. So a few halves are timed alone, each about half as long as the one before, which costs about
one step for all of them. Between two of those, nodes keep the proportions that they had.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from partitioner.profiling.samples import Floats, median_error

# A correction of this many standard errors is believed by half.
_DOUBT = 2.0
# Even the cheapest node does some work of its own.
_PROBE_SHARE = 0.75


def without_probes(
    phases_s: Floats, plain_s: Sequence[float], step_spread: float, *, runs_ahead: bool
) -> Floats:
    """Each phase's node times, less what timing them added to a plain step.

    That is the same for every node of a phase, and is less than the cheapest nodes take. It
    matters only where nodes take microseconds.

    Where the host `runs_ahead` of an accelerator, the cheapest nodes are no such bound: their
    probes ran while the accelerator was busy, and the delay shows later, when it has to wait for
    the host. There the bound is the median node.
    """
    percentile = 50 if runs_ahead else 5
    floors_s = [np.percentile(row[row > 0], percentile) if row.any() else 0.0 for row in phases_s]
    most_s = _PROBE_SHARE * np.minimum(phases_s, np.array(floors_s)[:, None])
    excess_s = -_believed_change_s(float(phases_s.sum()), plain_s, step_spread)
    result_s: Floats = phases_s - most_s * np.clip(excess_s / (most_s.sum() or 1.0), 0, 1)
    return result_s


def _believed_change_s(summed_s: float, direct_s: Sequence[float], step_spread: float) -> float:
    change_s = float(np.median(direct_s)) - summed_s
    noise_s = _DOUBT * summed_s * median_error(step_spread, len(direct_s))
    return change_s**3 / (change_s**2 + noise_s**2) if change_s else 0.0


def lengths_to_time(node_s: Floats) -> list[int]:
    """How many nodes, counted from the start of `node_s`, each half to be timed has."""
    running_s = np.cumsum(node_s)
    lengths = [len(node_s)]
    while lengths[-1] > 1:
        halved = int(np.searchsorted(running_s, running_s[lengths[-1] - 1] / 2, side="right"))
        lengths.append(max(1, min(halved, lengths[-1] - 1)))
    return lengths[1:]


def corrected(node_s: Floats, alone_s: Mapping[int, Sequence[float]], step_spread: float) -> Floats:
    """Times, none negative, whose running sum follows the direct timings as far as they are sure.

    `alone_s` has the direct timings by length, and includes those of all the nodes.
    """
    running_s = np.append(0, np.cumsum(node_s))
    lengths = sorted(alone_s)
    targets_s = []
    for length in lengths:
        summed_s = running_s[length]
        targets_s.append(summed_s + _believed_change_s(summed_s, alone_s[length], step_spread))
    rising_s = np.minimum.accumulate(targets_s[::-1])[::-1]
    result_s = np.zeros(len(node_s))
    for start, stop, gain_s in zip(
        [0, *lengths], lengths, np.diff(rising_s, prepend=0), strict=False
    ):
        shares = node_s[start:stop] + 1e-15
        result_s[start:stop] = gain_s * shares / shares.sum()
    return result_s
