"""Tensors that cross as several plain ones: encoded, quantized and sparse tensors.

`take_apart` gives a form, which goes in the header of the message, and the parts. The form
makes the tensor again.
"""

import math
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.graph import Count, Tensor
from partitioner.core.units import format_dtype, format_shape
from partitioner.introspection import internals
from partitioner.wire import FLOAT_BYTES, PLAIN, BuiltIn, Codec, Precision

Parts = dict[str, torch.Tensor]
# A smaller tensor would gain less from a built-in codec than its parts add to the header.
SMALLEST_ENCODED_BYTES = 512


class Encoded(msgspec.Struct, tag=True, array_like=True):
    codec: str
    shape: tuple[Count, ...]
    dtype: Literal["float64", "float32", "float16", "bfloat16"]

    @property
    def size_bytes(self) -> int:
        """What the tensor takes once it is decoded."""
        return math.prod(self.shape) * FLOAT_BYTES[self.dtype]

    def decode(self, codec: Codec, parts: Parts, device: torch.device | str) -> torch.Tensor:
        if isinstance(codec, Precision):
            values = codec.decode({name: t.to(device) for name, t in parts.items()}, self.shape)
        else:
            values = self._decode_on_the_host(codec, parts)
        tensor: torch.Tensor = values.to(device, getattr(torch, self.dtype)).reshape(self.shape)
        return tensor.detach()

    def _decode_on_the_host(self, codec: Codec, parts: Parts) -> torch.Tensor:
        arrays = {name: part.numpy() for name, part in parts.items()}
        try:
            values = _from_codec(codec.decode(arrays, self.shape), codec).reshape(self.shape)
        except Exception as error:
            if isinstance(codec, BuiltIn):
                raise
            raise PartitionerError(
                f"The codec {codec.name} failed to decode {format_shape(self.shape)} values: "
                f"{first_line(error)}"
            ) from error
        if self.dtype == "float16":
            # A value near the largest may have been rounded up past it.
            largest = torch.finfo(torch.float16).max
            values = values.float()
            values = torch.where(values.isinf(), values, values.clamp(-largest, largest))
        return values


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
    if codec is PLAIN or not tensor.is_floating_point():
        return None
    shape = tuple(tensor.shape)
    dtype: Any = format_dtype(tensor.dtype)
    parts = None
    if isinstance(codec, Precision):
        if codec.sent_bytes(Tensor("", tensor.nbytes, None, False, shape, dtype)) < tensor.nbytes:
            parts = codec.encode(tensor)
    elif tensor.nbytes >= SMALLEST_ENCODED_BYTES or not isinstance(codec, BuiltIn):
        parts = _encode_on_the_host(tensor, codec)
    return None if parts is None else (Encoded(codec.key, shape, dtype), parts)


def as_numpy(tensor: torch.Tensor) -> Any:
    """What a codec is given: float32 or float64, read-only, and with no copy if none is needed."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    values = tensor.detach().to("cpu", dtype).contiguous().numpy()
    values.flags.writeable = False
    return values


def _from_codec(array: Any, codec: Codec) -> torch.Tensor:
    """The user's codec may fill the same array again for the next tensor, so that is copied."""
    if not isinstance(codec, BuiltIn):
        array = np.asarray(array).copy()
    return torch.from_numpy(np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"]))


def _encode_on_the_host(tensor: torch.Tensor, codec: Codec) -> Parts | None:
    try:
        parts = codec.encode(as_numpy(tensor))
        if parts is None:
            return None
        return {str(name): _from_codec(own, codec) for name, own in parts.items()}
    except Exception as error:
        raise PartitionerError(
            f"The codec {codec.name} failed to make a dict of numpy arrays: {first_line(error)}"
        ) from error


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
