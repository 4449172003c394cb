"""Timing each family of codecs on the same made-up tensor, so that two machines can be compared.

A codec's time depends on the values, which a profile does not have. So a calibration times the real
tensors, and the planner multiplies that by how much longer this probe takes on the device.
"""

import functools
import timeit

import numpy as np

from partitioner.core.profile import CodecTime
from partitioner.wire.codecs.codec import Array, Codec
from partitioner.wire.codecs.images import Jpeg, Uint8, Webp
from partitioner.wire.codecs.lossless import Lossless
from partitioner.wire.codecs.step import Signs, Step, Unbiased
from partitioner.wire.codecs.transform import Transform, as_vectors, fit_transform

_RUNS = 5


@functools.cache
def time_codecs() -> dict[str, CodecTime]:
    """The least of a few runs of each, by family."""
    noise = np.random.default_rng(0).standard_normal((1, 3, 160, 160), np.float32)
    image = noise.cumsum(axis=3)
    features = np.maximum(noise.reshape(1, 48, 40, 40), 0)
    fit = fit_transform(as_vectors(image, 8), None, 8)
    for_images = (Uint8(), Jpeg(95), Webp(95), Transform(0.05, fit))
    for_features = (Lossless(), Step(0.25), Signs(0.25), Unbiased(1))
    return {codec.family: _time(codec, image) for codec in for_images} | {
        codec.family: _time(codec, features) for codec in for_features
    }


def _time(codec: Codec, values: Array) -> CodecTime:
    parts = codec.encode(values) or {}
    return CodecTime(
        min(timeit.repeat(lambda: codec.encode(values), number=1, repeat=_RUNS)),
        min(timeit.repeat(lambda: codec.decode(parts, values.shape), number=1, repeat=_RUNS)),
    )
