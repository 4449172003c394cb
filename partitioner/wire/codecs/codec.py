"""What the planner and the runtime need of a codec."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from partitioner.core.graph import Tensor

# A numpy array or a torch tensor. Codecs work on either, through `array_api_compat`, so a tensor is
# encoded on its own device, and with torch's conversions: numpy's to float16 is 25 times slower.
Array = Any
Parts = dict[str, Array]

_FLOAT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
# About what a tensor's parts add to the header of a message.
_HEADER_BYTES = 400


class Codec(ABC):
    """A way to send a floating-point tensor as some smaller arrays, its parts."""

    name: str
    changes_values = True

    @abstractmethod
    def encoded_bytes(self, count: int, shape: Sequence[int] | None) -> int | None:
        """The size of the parts for `count` values, or None if those cross as they are.

        A table's tensors have no shape.
        """

    @abstractmethod
    def encode(self, values: Array) -> Parts | None:
        """The parts, or None if these particular values have to cross as they are."""

    @abstractmethod
    def decode(self, parts: Mapping[str, Array], dtype: Any) -> Array:
        """The values, in any shape. The parts come from a message, so they may be damaged."""

    def sent_bytes(self, tensor: Tensor) -> int:
        """What a tensor or its gradient takes on the link. It is encoded only if that is less.

        A table's tensors have no dtype, and count as float32.
        """
        value_bytes = _FLOAT_BYTES.get(tensor.dtype or "float32")
        if value_bytes is None:
            return tensor.size_bytes
        encoded_bytes = self.encoded_bytes(tensor.size_bytes // value_bytes, tensor.shape)
        if encoded_bytes is None or encoded_bytes + _HEADER_BYTES >= tensor.size_bytes:
            return tensor.size_bytes
        return encoded_bytes


class Plain(Codec):
    """Sends every tensor as it is, whatever its dtype."""

    name = "fp32"
    changes_values = False

    def encoded_bytes(self, count: int, shape: Sequence[int] | None) -> None:
        return None

    def encode(self, values: Array) -> None:
        return None

    def decode(self, parts: Mapping[str, Array], dtype: Any) -> Array:
        raise ValueError("fp32 has no parts")
