"""The very same values, in fewer bytes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from partitioner.wire.codecs.codec import Array, BuiltIn, Parts
from partitioner.wire.codecs.entropy import Expansion, compress, planes, take_planes


class Lossless(BuiltIn):
    """A bit says whether each value is zero, as half are after a ReLU. The others go byte by byte.

    The sign is moved to the far end first, so that one byte holds a float32's whole exponent.
    """

    family = "lossless"
    changes_values = False
    keeps_zeros = True
    takes_sparse_gradients = True

    def encode(self, values: Array) -> Parts:
        bits = np.ascontiguousarray(values).ravel().view(f"<u{values.itemsize}")
        is_set = bits != 0
        others = bits[np.flatnonzero(is_set)]
        turned = others << 1 | others >> (8 * values.itemsize - 1)
        width = np.array([values.itemsize], np.uint8)
        return {"lossless": compress([width, np.packbits(is_set), *planes(turned)])}

    def decode(self, parts: Mapping[str, Array], shape: Sequence[int]) -> Array:
        source = Expansion(parts["lossless"])
        count = math.prod(shape)
        width = int(source.take(1)[0])
        bits = np.zeros(count, f"<f{width}").view(f"<u{width}")
        places = np.flatnonzero(np.unpackbits(source.take(-(-count // 8)), count=count).view(bool))
        turned = take_planes(source, len(places), bits.dtype)
        source.finish()
        bits[places] = turned >> 1 | turned << (8 * width - 1)
        return bits.view(f"<f{width}")
