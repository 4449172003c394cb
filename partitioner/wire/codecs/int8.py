"""One byte a value.

A transformer has a few channels that are far larger than the rest in every token, and would leave
the rest just a few of the 256 levels. So the largest channels cross as bfloat16, which is the upper
half of a float32's bits. Their places in the row hold only what that rounding left over.
"""

from collections.abc import Mapping, Sequence

from array_api_compat import array_namespace

from partitioner.wire.codecs.codec import Array, Parts
from partitioner.wire.codecs.rows import (
    SMALLEST_SCALE,
    RowCodec,
    check_indices,
    row_count,
    row_length,
)

# A little under 255, so that no rounding can take a value past the last level.
_INTERVALS = 254.99
_CHANNELS_PER_OUTLIER = 64
# An outlier's index takes two bytes, which limits the length of its row.
_LENGTHS_WITH_OUTLIERS = range(128, 2**15)


class Int8(RowCodec):
    """Each row's range is divided evenly. It has a float32 scale, and a byte that stands for 0."""

    family = "int8"

    def encoded_bytes(self, count: int, shape: Sequence[int] | None) -> int:
        rows = row_count(count, shape)
        return count + 5 * rows + 2 * (rows + 1) * _outlier_count(shape or ())

    def encode_rows(self, rows: Array, low: Array, high: Array, shape: Sequence[int]) -> Parts:
        xp = array_namespace(rows)
        parts: Parts = {}
        if count := _outlier_count(shape):
            rows, parts = _without_outliers(rows, xp.maximum(-low, high), count)
            low = xp.min(rows, axis=1, keepdims=True)
            high = xp.max(rows, axis=1, keepdims=True)
        low = low.clip(max=0)
        scale = ((high.clip(min=0) - low) / _INTERVALS).clip(min=SMALLEST_SCALE)
        zero = xp.round(-low / scale)
        levels = rows / scale
        levels += zero + 0.5  # The cast rounds down.
        values = xp.astype(levels, xp.uint8)
        return parts | {"values": values, "scale": scale, "zero": xp.astype(zero, xp.uint8)}

    def decode_rows(self, parts: Mapping[str, Array]) -> Array:
        xp = array_namespace(parts["values"])
        rows = xp.astype(parts["values"], xp.float32)
        rows -= xp.astype(parts["zero"], xp.float32)
        rows *= parts["scale"]
        if "large" in parts:
            check_indices(parts["large_at"], rows.shape[1])
            rows[:, xp.astype(parts["large_at"], xp.int64)] += _from_upper_half(parts["large"])
        return rows


def _outlier_count(shape: Sequence[int]) -> int:
    """How many channels of a token or a sample are kept from setting the scale of the others."""
    length = row_length(shape)
    if len(shape) in (2, 3) and length in _LENGTHS_WITH_OUTLIERS:
        return length // _CHANNELS_PER_OUTLIER
    return 0


def _without_outliers(rows: Array, largest: Array, count: int) -> tuple[Array, Parts]:
    """What is left of `rows` without their `count` largest channels, and the parts for those."""
    xp = array_namespace(rows)
    # Each row has an equal say in the choice, however large it is.
    shares = abs(rows)
    shares /= largest.clip(min=SMALLEST_SCALE)
    channels = xp.argsort(shares.sum(0))[-count:]
    values = rows[:, channels]
    large = xp.astype((values.view(xp.int32) + 2**15) >> 16, xp.int16)
    rest = shares  # Its memory is used again.
    rest[...] = rows
    rest[:, channels] = values - _from_upper_half(large)
    return rest, {"large": large, "large_at": xp.astype(channels, xp.int16)}


def _from_upper_half(large: Array) -> Array:
    xp = array_namespace(large)
    return (xp.astype(large, xp.int32) << 16).view(xp.float32)
