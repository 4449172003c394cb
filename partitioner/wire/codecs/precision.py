"""Codecs whose size follows from a tensor's shape, so that they need no calibration.

They work on numpy arrays and torch tensors alike, through `array_api_compat`. So a tensor is
encoded on its own device, and with torch's conversions: numpy's to float16 is 25 times slower.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from partitioner.core.graph import Tensor
from partitioner.wire.codecs.codec import Array, BuiltIn

FLOAT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
# About what a tensor's parts add to the header of a message.
_HEADER_BYTES = 400


class Precision(BuiltIn):
    """What `--precision` chooses."""

    @abstractmethod
    def encoded_bytes(self, count: int, shape: Sequence[int] | None) -> int | None:
        """The size of the parts for `count` values, or None if those cross as they are.

        A table's tensors have no shape.
        """

    def sent_bytes(self, tensor: Tensor) -> int:
        """What a tensor or its gradient takes on the link. It is encoded only if that is less.

        A table's tensors have no dtype, and count as float32.
        """
        value_bytes = FLOAT_BYTES.get(tensor.dtype or "float32")
        if value_bytes is None:
            return tensor.size_bytes
        encoded_bytes = self.encoded_bytes(tensor.size_bytes // value_bytes, tensor.shape)
        if encoded_bytes is None or encoded_bytes + _HEADER_BYTES >= tensor.size_bytes:
            return tensor.size_bytes
        return encoded_bytes


class Plain(Precision):
    """Sends every tensor as it is, whatever its dtype."""

    family = "fp32"
    changes_values = False
    keeps_zeros = True

    def encoded_bytes(self, count: int, shape: Sequence[int] | None) -> None:
        return None

    def encode(self, values: Array) -> None:
        return None

    def decode(self, parts: Mapping[str, Array], shape: Sequence[int]) -> Array:
        raise ValueError("fp32 has no parts")
