"""The safetensors format, without the copies that its library makes.

On a fast link those cost a sixth of the rate. Here a message is written as a list of views of the
tensors' own memory, and read as views of the buffer that it arrived in.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from partitioner.core.graph import Count

# That of torch's own tensors. On any other, matrix products round differently.
ALIGNMENT = 64
_METADATA = "__metadata__"

Message = list[bytes | memoryview]


class Raw(NamedTuple):
    """A tensor's bytes. Its `dtype` is written as safetensors does, such as `F32`."""

    dtype: str
    shape: tuple[int, ...]
    data: memoryview


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def value_bytes(dtype: str) -> int:
    """What one value takes. A dtype's name ends in its number of bits."""
    return 1 if dtype == "BOOL" else int(dtype.lstrip("BCFIU")) // 8


def write_safetensors(tensors: Mapping[str, Raw], metadata: dict[str, str]) -> Message:
    """The widest types come first, and then the largest, which keeps most tensors aligned."""
    table: dict[str, Any] = {_METADATA: metadata}
    order = sorted(tensors, key=lambda n: (-value_bytes(tensors[n].dtype), -len(tensors[n].data)))
    end = 0
    for name in order:
        dtype, shape, data = tensors[name]
        table[name] = _Entry(dtype, shape, (end, end + len(data)))
        end += len(data)
    start = msgspec.json.encode(table)
    start += b" " * (-(8 + len(start)) % ALIGNMENT)
    return [len(start).to_bytes(8, "little") + start, *(tensors[name].data for name in order)]


def read_safetensors(buffer: memoryview) -> tuple[dict[str, Raw], dict[str, str]]:
    """The tensors and the metadata. Raises unless the tensors fill the buffer exactly."""
    data_at = 8 + int.from_bytes(buffer[:8], "little")
    table = msgspec.json.decode(buffer[8:data_at])
    metadata = msgspec.convert(table.pop(_METADATA, {}), dict[str, str])
    entries = msgspec.convert(table, dict[str, _Entry])
    tensors = {}
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        if first != end or last < first or (data_at + first) % value_bytes(entry.dtype):
            raise ValueError(f"{name} is not where it should be")
        tensors[name] = Raw(entry.dtype, entry.shape, buffer[data_at + first : data_at + last])
        end = last
    if data_at + end != len(buffer):
        raise ValueError("its length is not that of its tensors")
    return tensors, metadata
