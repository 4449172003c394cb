"""Tensors that cross as several plain ones: encoded, quantized and sparse tensors.

`take_apart` gives a form, which goes in the header of the message, and the parts. The form's `join`
makes the tensor again.
"""

from typing import Any, Literal

import msgspec
import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Count, Tensor
from partitioner.core.units import format_dtype
from partitioner.introspection import internals
from partitioner.wire import PLAIN, Codec, codec_named

Parts = dict[str, torch.Tensor]


class Encoded(msgspec.Struct, tag=True, array_like=True):
    codec: str
    shape: tuple[Count, ...]
    dtype: Literal["float64", "float32", "float16", "bfloat16"]

    def join(self, parts: Parts, device: torch.device | str) -> torch.Tensor:
        there = {name: part.to(device) for name, part in parts.items()}
        values: torch.Tensor = codec_named(self.codec).decode(there, getattr(torch, self.dtype))
        return values.view(self.shape).detach()


class Quantized(msgspec.Struct, tag=True, array_like=True):
    scale: float
    zero_point: int

    def join(self, parts: Parts, device: torch.device | str) -> torch.Tensor:
        values = parts["values"].to(device)
        return internals.quantized_from_integers(values, self.scale, self.zero_point)


class Sparse(msgspec.Struct, tag=True, array_like=True):
    shape: tuple[Count, ...]
    layout: Literal["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"]

    def join(self, parts: Parts, device: torch.device | str) -> torch.Tensor:
        # torch trusts the indices of a sparse tensor, unless it is asked to check them.
        if self.layout == "sparse_coo":
            tensor = torch.sparse_coo_tensor(
                parts["indices"], parts["values"], self.shape, check_invariants=True
            ).coalesce()
        else:
            tensor = torch.sparse_compressed_tensor(
                parts["starts"],
                parts["indices"],
                parts["values"],
                self.shape,
                layout=getattr(torch, self.layout),
                check_invariants=True,
            )
        return tensor.to(device)


Form = Encoded | Quantized | Sparse


def take_apart(tensor: torch.Tensor, codec: Codec) -> tuple[Form, Parts] | None:
    """None for a tensor that crosses as it is."""
    if tensor.is_quantized:
        return _take_quantized_apart(tensor)
    if tensor.layout != torch.strided:
        return _take_sparse_apart(tensor)
    if codec is PLAIN:
        return None
    shape = tuple(tensor.shape)
    dtype: Any = format_dtype(tensor.dtype)
    gets_smaller = (
        codec.sent_bytes(Tensor("", tensor.nbytes, None, False, shape, dtype)) < tensor.nbytes
    )
    if gets_smaller and (parts := codec.encode(tensor)):
        return Encoded(codec.name, shape, dtype), parts
    return None


def _take_quantized_apart(tensor: torch.Tensor) -> tuple[Form, Parts]:
    whole_bytes = tensor.dtype in (torch.quint8, torch.qint8, torch.qint32)
    if tensor.qscheme() != torch.per_tensor_affine or not whole_bytes:
        raise PartitionerError(
            "A tensor that is quantized by channel, or to under 8 bits, cannot cross. "
            "Cut elsewhere."
        )
    return Quantized(tensor.q_scale(), tensor.q_zero_point()), {"values": tensor.int_repr()}


def _take_sparse_apart(tensor: torch.Tensor) -> tuple[Form, Parts]:
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
        parts = {"indices": tensor.indices()}
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = {"starts": tensor.crow_indices(), "indices": tensor.col_indices()}
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = {"starts": tensor.ccol_indices(), "indices": tensor.row_indices()}
    else:
        raise PartitionerError(f"A tensor of layout {tensor.layout} cannot cross. Cut elsewhere.")
    layout = str(tensor.layout).removeprefix("torch.")
    form = Sparse(tuple(tensor.shape), layout)  # type: ignore[arg-type]
    return form, parts | {"values": tensor.values()}
