"""Tensors as messages of safetensors: plain bytes, from which nothing can be unpickled or run."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import msgspec
import numpy as np
import torch

from partitioner import wire
from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.units import format_bytes
from partitioner.execution.forms import Encoded, Form, take_apart
from partitioner.tracing import device_for
from partitioner.wire import ALIGNMENT, PLAIN, PRECISIONS, Codec, Message

H = TypeVar("H")
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
    **{"BOOL": torch.bool, "C64": torch.complex64},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# For each tensor that crosses in parts: its form, and the names of the parts.
_FORMS = msgspec.json.Decoder(dict[str, tuple[Form, list[str]]])


def encode(
    header: object,
    tensors: Mapping[str, torch.Tensor],
    codecs: Mapping[str, Codec] | None = None,
) -> Message:
    """One message. A floating-point tensor goes through the codec that `codecs` has for it."""
    sent: dict[str, torch.Tensor] = {}
    forms = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach()
        if apart := take_apart(tensor, codecs.get(name, PLAIN) if codecs else PLAIN):
            form, parts = apart
            forms[name] = (form, list(parts))
            sent |= {f"{name}:{part}": value for part, value in parts.items()}
        else:
            sent[name] = tensor
    raw = {name: _as_raw(tensor) for name, tensor in sent.items()}
    return wire.write_safetensors(raw, {"header": _json(header), "forms": _json(forms)})


def decode(
    message: memoryview,
    kind: type[H],
    device: torch.device | str = "cpu",
    codecs_for: Callable[[H], Mapping[str, Codec]] = lambda _: PRECISIONS,
    most_bytes: float = math.inf,
) -> tuple[H, dict[str, torch.Tensor]]:
    """The header, which must be a `kind`, and the tensors in their own dtypes and layouts.

    `codecs_for` the header are the only ones that may run, by key. If they would make more than
    `most_bytes`, none does.
    """
    try:
        raw, metadata = wire.read_safetensors(memoryview(message))
        plain = {name: _as_tensor(own) for name, own in raw.items()}
        header = msgspec.json.decode(metadata["header"], type=kind)
        forms = _FORMS.decode(metadata["forms"])
        encoded = [form for form, _ in forms.values() if isinstance(form, Encoded)]
        codecs = codecs_for(header) if encoded else {}
        _check_expansion(encoded, codecs, most_bytes)
        joined = {}
        for name, (form, names) in forms.items():
            parts = {part: plain.pop(f"{name}:{part}") for part in names}
            if isinstance(form, Encoded):
                joined[name] = form.decode(codecs[form.codec], parts, device)
            else:
                joined[name] = form.join(parts, device)
    except (torch.cuda.OutOfMemoryError, PartitionerError):
        raise
    except Exception as error:
        raise PartitionerError(f"The message is damaged: {first_line(error)}") from None
    # numpy aligns what a codec made no better than a message does.
    decoded = {name: joined.pop(name) for name in forms if isinstance(forms[name][0], Encoded)}
    aligned = {
        name: t.to(device_for(t, device), copy=t.data_ptr() % ALIGNMENT > 0)
        for name, t in (plain | decoded).items()
    }
    return header, aligned | joined


def _check_expansion(forms: list[Encoded], codecs: Mapping[str, Codec], most_bytes: float) -> None:
    for form in forms:
        if form.codec not in codecs:
            raise PartitionerError(
                f"The message uses the codec {form.codec!r}, which was not agreed."
            )
    # What a precision makes is bounded by the size of its parts.
    size_bytes = sum(form.size_bytes for form in forms if form.codec not in PRECISIONS)
    if size_bytes > most_bytes:
        raise PartitionerError(
            f"The message would expand to {format_bytes(size_bytes)}, over the limit of "
            f"{format_bytes(most_bytes)}. Use a smaller batch, or raise --max-message."
        )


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
