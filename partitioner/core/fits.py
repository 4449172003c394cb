"""What a calibration has learnt about one tensor, for a codec to use. It holds no sample."""

import math
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Count


class Packed(msgspec.Struct, frozen=True):
    """An array, in little-endian order. JSON has its `data` in base 64."""

    dtype: Literal["<f2", "<f4"]
    shape: tuple[Count, ...]
    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) != math.prod(self.shape) * np.dtype(self.dtype).itemsize:
            raise PartitionerError("An array does not have as many values as its shape.")

    def __repr__(self) -> str:
        return f"<Array of shape {self.shape}>"

    @staticmethod
    def of(array: NDArray[Any]) -> "Packed":
        """`array`, which is of float16 or float32."""
        return Packed("<f2" if array.itemsize == 2 else "<f4", array.shape, array.tobytes())

    def array(self) -> NDArray[Any]:
        """The values, read-only."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


Fit = dict[str, Packed]
