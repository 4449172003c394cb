"""Two bytes a value."""

from collections.abc import Mapping, Sequence

from array_api_compat import array_namespace

from partitioner.wire.codecs.codec import Array, Parts
from partitioner.wire.codecs.rows import SMALLEST_SCALE, RowCodec, row_count

# The largest value of a row becomes at most this. float16 overflows at 65,504.
_ROOM = 2.0**15


class Fp16(RowCodec):
    """Each row has a float32 scale. It is a power of two, which adds no rounding of its own."""

    family = "fp16"

    def encoded_bytes(self, count: int, shape: Sequence[int] | None) -> int:
        return 2 * count + 4 * row_count(count, shape)

    def encode_rows(self, rows: Array, low: Array, high: Array, shape: Sequence[int]) -> Parts:
        xp = array_namespace(rows)
        needed = (xp.maximum(-low, high) / _ROOM).clip(min=SMALLEST_SCALE)
        scale = 2 ** xp.ceil(xp.log2(needed))
        return {"values": xp.astype(rows / scale, xp.float16), "scale": scale}

    def decode_rows(self, parts: Mapping[str, Array]) -> Array:
        xp = array_namespace(parts["values"])
        rows = xp.astype(parts["values"], xp.float32)
        rows *= parts["scale"]
        return rows
