"""Tensors as messages of safetensors: plain bytes, from which nothing can be unpickled or run."""

from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

import msgspec
import numpy as np
import torch

from partitioner import wire
from partitioner.core.errors import PartitionerError, first_line
from partitioner.execution.forms import Form, take_apart
from partitioner.tracing import device_for
from partitioner.wire import ALIGNMENT, PLAIN, Codec, Message

H = TypeVar("H")
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool, "C64": torch.complex64},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# For each tensor that crosses in parts: its form, and the names of the parts.
_FORMS = msgspec.json.Decoder(dict[str, tuple[Form, list[str]]])


def encode(
    header: object,
    tensors: Mapping[str, torch.Tensor],
    codec: Codec = PLAIN,
    exact: Collection[str] = (),
) -> Message:
    """One message. Floating-point tensors go through `codec`, unless named in `exact`."""
    sent: dict[str, torch.Tensor] = {}
    forms = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach()
        if apart := take_apart(tensor, PLAIN if name in exact else codec):
            form, parts = apart
            forms[name] = (form, list(parts))
            sent |= {f"{name}:{part}": value for part, value in parts.items()}
        else:
            sent[name] = tensor
    raw = {name: _as_raw(tensor) for name, tensor in sent.items()}
    return wire.write_safetensors(raw, {"header": _json(header), "forms": _json(forms)})


def decode(
    message: memoryview, kind: type[H], device: torch.device | str = "cpu"
) -> tuple[H, dict[str, torch.Tensor]]:
    """The header, which must be a `kind`, and the tensors in their own dtypes and layouts."""
    try:
        raw, metadata = wire.read_safetensors(memoryview(message))
        plain = {name: _as_tensor(own) for name, own in raw.items()}
        header = msgspec.json.decode(metadata["header"], type=kind)
        joined = {}
        for name, (form, parts) in _FORMS.decode(metadata["forms"]).items():
            joined[name] = form.join({part: plain.pop(f"{name}:{part}") for part in parts}, device)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        raise PartitionerError(f"The message is damaged: {first_line(error)}") from None
    aligned = {
        name: t.to(device_for(t, device), copy=t.data_ptr() % ALIGNMENT > 0)
        for name, t in plain.items()
    }
    return header, aligned | joined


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


def _as_raw(tensor: torch.Tensor) -> wire.Raw:
    """A view of the tensor's own memory, if that is on the host and contiguous."""
    if tensor.dtype not in _NAMES:
        raise PartitionerError(f"A tensor of {tensor.dtype} cannot cross. Cut elsewhere.")
    flat = tensor.cpu().resolve_conj().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = np.from_dlpack(flat.view(torch.uint8)).data
    return wire.Raw(_NAMES[tensor.dtype], tuple(tensor.shape), data)


def _as_tensor(raw: wire.Raw) -> torch.Tensor:
    dtype = _DTYPES[raw.dtype]
    flat = torch.frombuffer(raw.data, dtype=dtype) if raw.data else torch.empty(0, dtype=dtype)
    return flat.view(raw.shape).detach()


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
