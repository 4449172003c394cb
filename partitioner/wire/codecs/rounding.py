"""What codecs share that round values to whole numbers of a step."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from partitioner.wire.codecs.codec import STEPS, Array, BuiltIn, Parts
from partitioner.wire.codecs.entropy import Expansion, compress
from partitioner.wire.codecs.lossless import Lossless
from partitioner.wire.codecs.rows import is_mask

# float32 holds whole numbers up to 2**24 exactly.
_MOST_STEPS = 2**24
# A difference of two such numbers, doubled for its sign, still fits 16 bits.
_MOST_STEPS_IN_INT16 = 2**13


class Unfit(Exception):
    """These values cannot be rounded to a step."""


class Rounding(BuiltIn):
    """Nothing is ever clipped. A tensor that no step suits, as one with a NaN, goes losslessly."""

    levels = STEPS

    @abstractmethod
    def write(self, values: Array) -> Iterable[Array]:
        """The pieces to compress, for float32 values. May raise `Unfit`."""

    @abstractmethod
    def read(self, source: Expansion, shape: Sequence[int]) -> Array:
        """The values, from those pieces."""

    def encode(self, values: Array) -> Parts:
        try:
            with np.errstate(all="ignore"):
                if is_mask(values.min(), values.max()):
                    raise Unfit
                return {"steps": compress(self.write(values.astype(np.float32, copy=False)))}
        except Unfit:
            return Lossless().encode(values)

    def decode(self, parts: Mapping[str, Array], shape: Sequence[int]) -> Array:
        if "steps" not in parts:
            return Lossless().decode(parts, shape)
        source = Expansion(parts["steps"])
        values = self.read(source, shape)
        source.finish()
        return values


def as_integers(whole: Array) -> Array:
    """Floats that are whole numbers, in the narrowest type that `write_rows` takes."""
    largest = np.maximum(whole.max(), -whole.min())
    if not largest < _MOST_STEPS:  # Any comparison with NaN is false.
        raise Unfit
    dtype: Any = np.int16 if largest < _MOST_STEPS_IN_INT16 else np.int32
    return whole.astype(dtype, order="C")
