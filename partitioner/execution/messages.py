"""Messages as safetensors: plain bytes, from which nothing can be unpickled or run."""

from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

import msgspec
import torch

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.precision import Precision
from partitioner.execution.forms import Form, take_apart
from partitioner.tracing.inputs import device_for
from partitioner.wire import framing
from partitioner.wire.transport import ALIGNMENT, Message

H = TypeVar("H")
# For each tensor that crosses in parts: its form, and the names of the parts.
_FORMS = msgspec.json.Decoder(dict[str, tuple[Form, list[str]]])


def encode(
    header: object,
    tensors: Mapping[str, torch.Tensor],
    precision: Precision = "fp32",
    exact: Collection[str] = (),
) -> Message:
    """One message. Floating-point tensors are narrowed to `precision`, unless named in `exact`."""
    sent: dict[str, torch.Tensor] = {}
    forms = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach()
        if apart := take_apart(tensor, "fp32" if name in exact else precision):
            form, parts = apart
            forms[name] = (form, list(parts))
            sent |= {f"{name}:{part}": value for part, value in parts.items()}
        else:
            sent[name] = tensor
    return framing.write(sent, {"header": _json(header), "forms": _json(forms)})


def decode(
    message: memoryview, kind: type[H], device: torch.device | str = "cpu"
) -> tuple[H, dict[str, torch.Tensor]]:
    """The header, which must be a `kind`, and the tensors in their own dtypes and layouts."""
    try:
        plain, metadata = framing.read(message)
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


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
