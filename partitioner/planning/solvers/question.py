"""What the solvers are asked, and what they answer."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from partitioner.planning.cost import Floats, Placement


class Candidate(NamedTuple):
    """A placement, and the number of the calibrated choice that it is sent with, if any."""

    placement: Placement
    choice: int | None = None

    @property
    def key(self) -> bytes | int:
        """What tells it from any other candidate. A choice has only one placement."""
        return self.placement.tobytes() if self.choice is None else self.choice


class Question(NamedTuple):
    """What to minimize, the limits to keep, and the keys of candidates that are not wanted."""

    objective: Floats
    limits: list[tuple[Floats, float]]
    excluded: Collection[bytes | int] = ()

    def allows(self, quantities: Floats) -> bool:
        """Whether these keep to the limits."""
        return all(row @ quantities <= most for row, most in self.limits)


class Solution(NamedTuple):
    """A placement whose objective `value` is within the fraction `gap` of the best."""

    placement: Placement
    value: float
    gap: float = 0.0
    status: Literal["optimal", "time limit"] = "optimal"
    choice: int | None = None

    @property
    def candidate(self) -> Candidate:
        """The placement, with its choice."""
        return Candidate(self.placement, self.choice)
