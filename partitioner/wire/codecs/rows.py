"""What codecs share that give each token or channel a scale of its own.

A tensor is viewed as a matrix, with a row for each scale. So small gradients do not vanish, large
values do not overflow, and an outlier costs accuracy in its own row only.

No scale can span both ordinary values and an infinity, a NaN or the huge numbers that masks are
made of. A row that holds one crosses as it is.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from array_api_compat import array_namespace

from partitioner.wire.codecs.codec import Array, Parts
from partitioner.wire.codecs.precision import Precision

# Keeps a scale a normal float32, also for a row of zeros.
SMALLEST_SCALE = 2.0**-126
# Shorter rows are joined, so that scales stay a small part of a message.
_SHORTEST_ROW = 32
# Models mask with -1e4, -1e9 or `finfo.min`, which dwarf the largest value that is left.
_MASKED_BELOW = -5e3
_MASKED_RATIO = 100


def row_length(shape: Sequence[int]) -> int:
    """How many neighbouring values share one scale.

    That is a channel of one image, which has four axes or more. Otherwise it is the last axis,
    which is one token of a sequence, or one sample.
    """
    first_axis = 2 if len(shape) >= 4 else max(len(shape) - 1, 0)
    while first_axis > 0 and math.prod(shape[first_axis:]) < _SHORTEST_ROW:
        first_axis -= 1
    return math.prod(shape[first_axis:])


def row_count(count: int, shape: Sequence[int] | None) -> int:
    """How many scales `count` values have. With no shape, they are left out of the size."""
    return 0 if shape is None else count // max(row_length(shape), 1)


def check_indices(indices: Array, length: int) -> None:
    """An index that is out of range would end a CUDA context for good."""
    if indices.min() < 0 or indices.max() >= length:
        raise ValueError("a row or a channel is out of range")


def is_mask(low: Array, high: Array) -> Array:
    """Whether values from `low` to `high` hold the huge negative number that a mask is made of."""
    return (low < _MASKED_BELOW) & (low / _MASKED_RATIO < -abs(high))


class RowCodec(Precision):
    """Sets extreme rows apart, and leaves the others to a subclass, in float32."""

    @abstractmethod
    def encode_rows(self, rows: Array, low: Array, high: Array, shape: Sequence[int]) -> Parts:
        """`low` and `high` are columns with each row's ends. `shape` is the whole tensor's."""

    @abstractmethod
    def decode_rows(self, parts: Mapping[str, Array]) -> Array:
        """The rows, in float32."""

    def encode(self, values: Array) -> Parts | None:
        xp = array_namespace(values)
        rows = xp.reshape(values, (-1, row_length(values.shape)))
        low = xp.astype(xp.min(rows, axis=1, keepdims=True), xp.float32, copy=False)
        high = xp.astype(xp.max(rows, axis=1, keepdims=True), xp.float32, copy=False)
        limit = min(float(xp.finfo(values.dtype).max), float(xp.finfo(xp.float32).max)) / 4
        # Any comparison with NaN is false.
        is_finite = (low > -limit) & (high < limit)
        is_extreme = is_mask(low, high) | ~is_finite
        parts = {}
        if count := int(is_extreme.sum()):
            if 2 * count >= len(rows):
                return None
            parts["exact_at"] = xp.nonzero(is_extreme)[0]
            parts["exact"] = rows[parts["exact_at"]]
            rows, low, high = (xp.where(is_extreme, 0, own) for own in (rows, low, high))
        rows = xp.astype(rows, xp.float32, copy=False)
        return parts | self.encode_rows(rows, low, high, values.shape)

    def decode(self, parts: Mapping[str, Array], shape: Sequence[int]) -> Array:
        rows = self.decode_rows(parts)
        if "exact" in parts:
            rows = array_namespace(rows).astype(rows, parts["exact"].dtype, copy=False)
            check_indices(parts["exact_at"], len(rows))
            rows[parts["exact_at"]] = parts["exact"]
        return rows
