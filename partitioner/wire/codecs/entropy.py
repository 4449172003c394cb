"""Whole numbers as few bytes, in about a nanosecond or two for each.

zstd gives each byte a Huffman code, so on its own it spends at least a bit on a value, and one
table on all of them. Two things bring it near the values' entropy:

- Rows are sorted into classes by their mean size, and each class gets a table of its own.
- In a class of small values, two, four or eight share a byte. A value too large for its share is
  written as the largest that fits, and the rest of it follows at the end.

    row classes | class 1, 8 values a byte | ... | class 15, 2 bytes each | rests | rests over 254
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# A row is in class k if its mean is at most the k-th of these, and over the one before.
_CLASS_MEANS = np.array([0, 0.04, 0.15, 0.35, 0.7, 1.2, 2, 3.2, 5, 8, 13, 22, 40, 70, 120])
# The bits that a value has in each class. The first holds only zeros.
_WIDTHS = (0, 1, 2, 2, 4, 4, 4, 8, 8, 8, 8, 8, 8, 16, 16, 16)
_WINDOW_LOG = 17
# Repeats are rare in such data, and a short one costs more than its values, so few are looked for.
_HUFFMAN_ONLY = zstandard.ZstdCompressionParameters(
    window_log=_WINDOW_LOG, hash_log=6, min_match=7, strategy=zstandard.STRATEGY_FAST
)


def compress(pieces: Iterable[NDArray[Any]]) -> Bytes:
    """The arrays' bytes in a row. Each array gets a table of its own."""
    stream = zstandard.ZstdCompressor(compression_params=_HUFFMAN_ONLY).compressobj()
    blocks = []
    for piece in pieces:
        blocks.append(stream.compress(np.ascontiguousarray(piece).data))
        blocks.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    return np.frombuffer(bytearray().join([*blocks, stream.flush()]), np.uint8)


class Expansion:
    """Reads back what `compress` wrote. It never expands more than is asked for."""

    def __init__(self, data: Bytes) -> None:
        decompressor = zstandard.ZstdDecompressor(max_window_size=2**_WINDOW_LOG)
        self._stream = decompressor.stream_reader(data.tobytes())

    def take(self, count: int, dtype: Any = np.uint8) -> NDArray[Any]:
        """The next `count` values."""
        size_bytes = count * np.dtype(dtype).itemsize
        content = self._stream.read(size_bytes)
        if len(content) != size_bytes:
            raise ValueError("it holds too few values")
        return np.frombuffer(content, dtype)

    def finish(self) -> None:
        """Raise unless everything has been taken."""
        if self._stream.read(1):
            raise ValueError("it holds too many values")


def write_rows(rows: NDArray[np.signedinteger[Any]]) -> Iterator[NDArray[Any]]:
    """The pieces to `compress` for a matrix of int16 or int32."""
    is_signed = bool(rows.min() < 0)
    if is_signed:
        # 0, -1, 1, -2, ... become 0, 1, 2, 3, ...
        rows = (rows << 1) ^ (rows >> (8 * rows.itemsize - 1))
    sizes = rows.view(f"u{rows.itemsize}")
    means = sizes.sum(axis=1, dtype=np.uint32 if rows.itemsize == 2 else None) / rows.shape[1]
    classes = np.searchsorted(_CLASS_MEANS, means).astype(np.uint8)
    classes[(classes == 0) & sizes.any(axis=1)] = 1  # A very long row's sum can wrap round to 0.
    yield np.append(classes, np.uint8(is_signed))
    rests = [np.empty(0, sizes.dtype)]
    for width, members in _members(classes):
        values = sizes[members].ravel()
        most = 2**width - 1
        rests.append(values[np.flatnonzero(values >= most)] - most)
        yield from _packed(np.minimum(values, most, out=values), width)
    rest = np.concatenate(rests)
    yield np.minimum(rest, 255).astype(np.uint8)
    yield from planes(rest[rest >= 255].astype("<u4"))


def read_rows(source: Expansion, row_count: int, length: int) -> NDArray[np.int32]:
    """The matrix that `write_rows` was given."""
    *_, is_signed = head = source.take(row_count + 1)
    if head.max() >= len(_WIDTHS):
        raise ValueError("a row's class is unknown")
    groups = []
    for width, members in _members(head[:-1]):
        values = _unpacked(source, len(members) * length, width)
        groups.append((members, values, np.flatnonzero(values == 2**width - 1)))
    ends = list(itertools.accumulate((len(at) for *_, at in groups), initial=0))
    rest = source.take(ends[-1]).astype(np.int32)
    is_large = rest == 255
    rest[is_large] = take_planes(source, int(is_large.sum()), "<i4")
    rows = np.zeros((row_count, length), np.int32)
    for (members, values, at), (start, end) in zip(groups, itertools.pairwise(ends), strict=True):
        values = values.astype(np.int32)
        values[at] += rest[start:end]
        if is_signed:
            values = (values >> 1) ^ -(values & 1)
        rows[members] = values.reshape(-1, length)
    return rows


def planes(values: NDArray[Any]) -> list[NDArray[Any]]:
    """The first byte of every value, then the second, and so on: each kind compresses apart."""
    return list(values.view(np.uint8).reshape(-1, values.itemsize).T)


def take_planes(source: Expansion, count: int, dtype: Any) -> NDArray[Any]:
    """The values whose `planes` come next."""
    taken = [source.take(count) for _ in range(np.dtype(dtype).itemsize)]
    values: NDArray[Any] = np.stack(taken, axis=1).view(dtype)
    return values.ravel()


def _members(classes: Bytes) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """The width and the rows of each class that has anything to write."""
    for number in np.flatnonzero(np.bincount(classes)):
        if _WIDTHS[number]:
            yield _WIDTHS[number], np.flatnonzero(classes == number)


def _packed(values: NDArray[Any], width: int) -> list[NDArray[Any]]:
    """Neighbours are joined in pairs, and the pairs again, until they fill a byte."""
    if width == 16:
        return planes(values.astype("<u2", copy=False))
    packed = np.zeros(-(-len(values) // 8) * 8, np.uint8)
    packed[: len(values)] = values
    while width < 8:
        pairs = packed.view("<u2")
        packed = (pairs | pairs >> (8 - width)).astype(np.uint8)
        width *= 2
    return [packed]


def _unpacked(source: Expansion, count: int, width: int) -> NDArray[Any]:
    if width == 16:
        return take_planes(source, count, "<u2")
    values = source.take(-(-count // 8) * width)
    half = 4
    while half >= width:
        pairs = values.astype("<u2")
        values = ((pairs | pairs << (8 - half)) & (2**half - 1) * 0x101).view(np.uint8)
        half //= 2
    return values[:count]
