"""The safetensors format, without the copies that its library makes.

On a fast link those cost a sixth of the rate. Here a message is written as a list of views of the
tensors' own memory, and read as views of the buffer that it arrived in.
"""

from typing import Any

import msgspec
import numpy as np
import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Count
from partitioner.wire.transport import ALIGNMENT, Message

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def write(tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> Message:
    """The widest types come first, and then the largest, which keeps most tensors aligned."""
    table: dict[str, Any] = {_METADATA: metadata}
    parts = []
    end = 0
    order = sorted(tensors.items(), key=lambda item: (-item[1].element_size(), -item[1].numel()))
    for name, tensor in order:
        if tensor.dtype not in _NAMES:
            raise PartitionerError(f"A tensor of {tensor.dtype} cannot cross. Cut elsewhere.")
        flat = tensor.cpu().resolve_conj().reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        parts.append(np.from_dlpack(flat.view(torch.uint8)).data)
        table[name] = _Entry(
            _NAMES[tensor.dtype], tuple(tensor.shape), (end, end := end + flat.nbytes)
        )
    start = msgspec.json.encode(table)
    start += b" " * (-(8 + len(start)) % ALIGNMENT)
    return [len(start).to_bytes(8, "little") + start, *parts]


def read(buffer: memoryview) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors and the metadata. Raises unless the tensors fill the buffer exactly."""
    data_at = 8 + int.from_bytes(buffer[:8], "little")
    table = msgspec.json.decode(buffer[8:data_at])
    metadata = msgspec.convert(table.pop(_METADATA, {}), dict[str, str])
    entries = msgspec.convert(table, dict[str, _Entry])
    tensors = {}
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        dtype = _DTYPES[entry.dtype]
        (first, last) = entry.data_offsets
        count, rest = divmod(last - first, dtype.itemsize)
        if first != end or count < 0 or rest or (data_at + first) % dtype.itemsize:
            raise ValueError(f"{name} is not where it should be")
        flat = (
            torch.frombuffer(buffer, dtype=dtype, count=count, offset=data_at + first)
            if count
            else torch.empty(0, dtype=dtype)
        )
        tensors[name] = flat.view(entry.shape).detach()
        end = last
    if data_at + end != len(buffer):
        raise ValueError("its length is not that of its tensors")
    return tensors, metadata
