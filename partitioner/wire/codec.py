"""Messages as safetensors: plain bytes, from which nothing can be unpickled or run."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

import msgspec
import torch

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.precision import Precision, narrowing
from partitioner.core.units import format_dtype
from partitioner.wire import framing
from partitioner.wire.transport import ALIGNMENT, Message

H = TypeVar("H")
_FLOATS = {format_dtype(d): d for d in (torch.double, torch.float, torch.half, torch.bfloat16)}
_FP16_ROOM = 2.0**14
# The dtype and the scale that restore each narrowed tensor.
_NARROWED = msgspec.json.Decoder(dict[str, tuple[str, float]])


def encode(
    header: object,
    tensors: Mapping[str, torch.Tensor],
    precision: Precision = "fp32",
    exact: Collection[str] = (),
) -> Message:
    """One message. Floating-point tensors are narrowed to `precision`, unless named in `exact`."""
    sent, narrowed = {}, {}
    for name, tensor in tensors.items():
        sent[name], dtype = tensor.detach(), format_dtype(tensor.dtype)
        if narrowing(dtype, precision) > 1 and name not in exact and tensor.numel():
            sent[name], scale = _narrow(sent[name], precision)
            narrowed[name] = (dtype, scale)
    return framing.write(sent, {"header": _json(header), "narrowed": _json(narrowed)})


def decode(
    message: memoryview, kind: type[H], device: torch.device | str = "cpu"
) -> tuple[H, dict[str, torch.Tensor]]:
    """The header, which must be a `kind`, and the tensors in their own dtypes."""
    try:
        tensors, metadata = framing.read(message)
        header = msgspec.json.decode(metadata["header"], type=kind)
        narrowed = _NARROWED.decode(metadata["narrowed"]).items()
        widening = [(n, _FLOATS[dtype], scale) for n, (dtype, scale) in narrowed if n in tensors]
    except Exception as error:
        raise PartitionerError(f"The message is damaged: {first_line(error)}") from None
    tensors = {name: t.to(device, copy=t.data_ptr() % ALIGNMENT > 0) for name, t in tensors.items()}
    for name, dtype, scale in widening:
        tensors[name] = tensors[name].to(dtype).mul_(scale)
    return header, tensors


def in_parts(
    tensors: Mapping[str, torch.Tensor], most_bytes: int
) -> Iterator[dict[str, torch.Tensor]]:
    """At least one part. Each holds up to `most_bytes`, or else one larger tensor."""
    part: dict[str, torch.Tensor] = {}
    part_bytes = 0
    for name, tensor in tensors.items():
        size_bytes = tensor.numel() * tensor.element_size()
        if part and part_bytes + size_bytes > most_bytes:
            yield part
            part = {}
            part_bytes = 0
        part[name] = tensor
        part_bytes += size_bytes
    yield part


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _narrow(tensor: torch.Tensor, precision: Precision) -> tuple[torch.Tensor, float]:
    """Scaled per tensor, so that small gradients do not vanish and large values do not overflow."""
    low, high = torch.aminmax(tensor)
    largest = max(-float(low), float(high))
    if not math.isfinite(largest):
        # Masks hold infinities, which no scale can carry.
        return tensor.clone(), 1.0
    largest = max(largest, 1e-30)
    if precision == "int8":
        return tensor.float().div(largest / 127).round_().to(torch.int8), largest / 127
    scale = 2.0 ** math.ceil(math.log2(largest)) / _FP16_ROOM
    return tensor.div(scale).to(torch.float16), scale
