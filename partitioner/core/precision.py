"""The formats in which floating-point tensors can cross, and what they then take."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Tensor

Precision = Literal["fp32", "fp16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

_FLOAT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
_WIRE_BYTES = {"fp16": 2, "int8": 1}
# A group of values has a float32 scale and, in int8, a byte that stands for 0.
_GROUP_BYTES = {"fp16": 4, "int8": 5}
# Shorter rows are joined into one group, so that scales stay a small part of a message.
_SHORTEST_GROUP = 32
# About what narrowing a tensor adds to the header of a message.
_HEADER_BYTES = 256


def parse_precision(name: str) -> Precision:
    """`name`, if it is one of `PRECISIONS`."""
    for precision in PRECISIONS:
        if name == precision:
            return precision
    raise PartitionerError(f"The precision {name!r} is unknown. Use fp32, fp16 or int8.")


def group_length(shape: Sequence[int]) -> int:
    """How many neighbouring values share one scale.

    That is a channel of one image, which has four axes or more. Otherwise it is the last axis,
    which is one token of a sequence, or one sample.
    """
    first_axis = 2 if len(shape) >= 4 else max(len(shape) - 1, 0)
    while first_axis > 0 and math.prod(shape[first_axis:]) < _SHORTEST_GROUP:
        first_axis -= 1
    return math.prod(shape[first_axis:])


def is_narrowed(shape: Sequence[int], dtype: str, precision: Precision) -> bool:
    """Whether such a tensor gets smaller at `precision`. `fp32` sends every tensor as it is."""
    count = math.prod(shape)
    return _narrowed_bytes(count, shape, dtype, precision) is not None


def wire_bytes(tensor: Tensor, precision: Precision) -> int:
    """What `tensor`, or its gradient, takes on the link, with its scales.

    Labels are never narrowed. Nor are results, but only the graph knows which those are. An
    imported tensor has no dtype or shape, and counts as float32 with no scales.
    """
    dtype = tensor.dtype or "float32"
    if tensor.is_label or dtype not in _FLOAT_BYTES:
        return tensor.size_bytes
    count = tensor.size_bytes // _FLOAT_BYTES[dtype]
    return _narrowed_bytes(count, tensor.shape, dtype, precision) or tensor.size_bytes


def _narrowed_bytes(
    count: int, shape: Sequence[int] | None, dtype: str, precision: Precision
) -> int | None:
    """For `count` values, grouped as in `shape`. None if nothing would be gained."""
    if precision == "fp32" or dtype not in _FLOAT_BYTES:
        return None
    size_bytes = count * _WIRE_BYTES[precision]
    if shape is not None and (length := group_length(shape)):
        size_bytes += math.ceil(count / length) * _GROUP_BYTES[precision]
    return size_bytes if size_bytes + _HEADER_BYTES < count * _FLOAT_BYTES[dtype] else None
