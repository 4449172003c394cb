"""The order in which a step's micro-batches run. The planner prices it, and a client follows it.

Each micro-batch passes through the same *legs*. With one call to the server there are five: the
head, the way up, the tail, the way down, and the head's backward pass or the last stage. U-shaped
training makes two calls, and has nine. Each leg needs one *resource*, which does one thing at a
time. A resource takes every micro-batch through one leg before it begins its next leg:

    device    F0 F1 F2       B0 B1 B2
    uplink       0  1  2
    server          0  1  2
    downlink           0  1  2

All forward passes come first, as in GPipe (Huang et al., 2019), because that feeds the link
soonest. The device then holds the activations of the whole batch, as it would without them.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Resource = Literal["device", "uplink", "server", "downlink"]
MOST_MICRO_BATCHES = 128
# The most frames that a stream overlaps.
MOST_FRAMES_UNDER_WAY = 32


class Turn(NamedTuple):
    """One micro-batch on one leg. Both are counted from 0."""

    resource: Resource
    leg: int
    micro_batch: int


def turns(micro_batches: int, calls: int) -> list[Turn]:
    """Every turn of a step that makes so many `calls` to the server, in each resource's order."""
    call: list[Resource] = ["uplink", "server", "downlink", "device"]
    resources: list[Resource] = ["device", *(calls * call)]
    return [
        Turn(resource, leg, micro_batch)
        for leg, resource in enumerate(resources)
        for micro_batch in range(micro_batches)
    ]


def finish_s(durations_s: Sequence[Sequence[float]], rtt_s: float) -> float:
    """When a step ends, given `durations_s[micro_batch][leg]`.

    A message arrives half a round trip after it was sent, and the link is free meanwhile.
    """
    free_at_s: dict[Resource, float] = {}
    ready_at_s = [0.0] * len(durations_s)
    for resource, leg, micro_batch in turns(len(durations_s), len(durations_s[0]) // 4):
        start_s = max(ready_at_s[micro_batch], free_at_s.get(resource, 0.0))
        free_at_s[resource] = start_s + durations_s[micro_batch][leg]
        delay_s = rtt_s / 2 if resource in ("uplink", "downlink") else 0.0
        ready_at_s[micro_batch] = free_at_s[resource] + delay_s
    return max(ready_at_s)
