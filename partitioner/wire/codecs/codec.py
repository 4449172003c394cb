"""What the planner and the runtime need of a codec."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from partitioner.core.errors import PartitionerError
from partitioner.core.fits import Fit

# A numpy array or, for a `Precision`, a torch tensor too.
Array = Any
Parts = dict[str, Array]


class Codec(ABC):
    """A way to send a floating-point tensor as some smaller arrays, its parts.

    A subclass needs a `name`, by which the two sides agree on it, and the two methods. The
    gradient passes straight through a codec, as if it had changed nothing.
    """

    name: str
    changes_values = True
    # Whether exactly the values that were zero are zero afterwards.
    keeps_zeros = False
    # Whether it may be given a gradient as one row, without the values that a ReLU would discard.
    takes_sparse_gradients = False

    @property
    def key(self) -> str:
        """What a message calls it."""
        return self.name

    @abstractmethod
    def encode(self, values: Array) -> Parts | None:
        """Named numpy arrays, or None if these values are to cross as they are.

        `values` is a numpy array of float32 or float64. It is the model's own, so it is read-only.
        """

    @abstractmethod
    def decode(self, parts: Mapping[str, Array], shape: Sequence[int]) -> Array:
        """The values, as many as `shape` holds. The parts crossed a link, and may be damaged."""


class BuiltIn(Codec):
    """One of a family of codecs, such as `jpeg:95` of `jpeg`. Every server has all of these."""

    family: ClassVar[str]
    # The levels that a calibration tries, each with its error beside the others', finest first.
    # A family with no levels has none.
    levels: ClassVar[Mapping[float, float]] = {}
    # The one that a calibration tries first.
    usual_level: ClassVar[float] = 0.0
    # The keys of what the codec takes from a calibration.
    fit_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, level: float | None = None, fit: Fit | None = None) -> None:
        if (level is None) == bool(self.levels):
            example = f":{self.usual_level:g}" if self.levels else ""
            raise PartitionerError(f"Write the codec {self.family} like {self.family}{example}.")
        if level is not None and not min(self.levels) <= level <= max(self.levels):
            raise PartitionerError(
                f"The level of {self.family} is from {min(self.levels):g} to "
                f"{max(self.levels):g}, and {level:g} is not."
            )
        self.level = level or 0.0
        self.name = self.family if level is None else f"{self.family}:{level:g}"
        self.fit = {key: array for key, array in (fit or {}).items() if key in self.fit_keys}


# Steps from 0.001 to 16, each about a fifth larger than the one before.
STEPS = {step: step for step in (float(f"{2 ** (k / 4):.2g}") for k in range(-40, 17))}
