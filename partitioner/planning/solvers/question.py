"""What the solvers are asked, and what they answer."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from partitioner.planning.cost import Floats, Placement


class Question(NamedTuple):
    """What to minimize, the limits to keep, and placements (as bytes) that are not wanted."""

    objective: Floats
    limits: list[tuple[Floats, float]]
    excluded: Collection[bytes] = ()


class Solution(NamedTuple):
    """A placement whose objective `value` is within the fraction `gap` of the best."""

    placement: Placement
    value: float
    gap: float = 0.0
    status: Literal["optimal", "time limit"] = "optimal"
