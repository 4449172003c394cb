"""What adding to a gradient takes, as every micro-batch after the first does."""

import statistics
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from partitioner.hardware import Clock

_RUNS = 5


def time_accumulation(
    parameters: Mapping[int, Sequence[nn.Parameter]], clock: Clock
) -> dict[int, float]:
    """The time for each node's `parameters`.

    Each run goes through all of the nodes, so that a sum has left the caches before its next turn.
    The weights stand in for the new gradients, whose size and layout they have.
    """
    addends = {node: [p.detach() for p in own] for node, own in parameters.items()}
    sums = {node: [torch.zeros_like(addend) for addend in own] for node, own in addends.items()}
    runs_s: dict[int, list[float]] = {node: [] for node in parameters}
    for _ in range(_RUNS):
        clock.now_s()
        marks = [clock.mark()]
        for node in parameters:
            for total, addend in zip(sums[node], addends[node], strict=True):
                total.add_(addend)
            marks.append(clock.mark())
        stamps_s = clock.read(marks)
        for index, node in enumerate(parameters):
            runs_s[node].append(max(0.0, stamps_s[index + 1] - stamps_s[index]))
    return {node: statistics.median(own) for node, own in runs_s.items()}
