"""An image input as 8-bit pixels: as they are, or as a JPEG or WebP file.

The model's input was pixels before it was normalized. A calibration notes each channel's least and
greatest value, which were 0 and 255, so the very pixels are found again. An image that goes beyond
those, or has no calibration, is scaled by its own range.
"""

import io
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from partitioner.core.fits import Fit, Packed
from partitioner.wire.codecs.codec import Array, BuiltIn, Parts
from partitioner.wire.codecs.entropy import Expansion, compress
from partitioner.wire.codecs.lossless import Lossless

# WebP takes no longer side.
_LONGEST_SIDE = 16383
_SHORTEST_SIDE = 8
# The error of a quality is about in proportion to how far it is from 101.
_QUALITIES = {
    float(quality): 101.0 - quality
    for quality in (100, 99, 98, 97, 96, 95, 94, 92, 90, 88, 85, 80, 75, 65, 50, 30, 10, 1)
}


def is_image(shape: Sequence[int]) -> bool:
    """Whether a tensor could be one or several grey or colour images, with channels first."""
    if len(shape) not in (3, 4) or shape[-3] not in (1, 3):
        return False
    return all(_SHORTEST_SIDE <= side <= _LONGEST_SIDE for side in shape[-2:])


def fit_range(batches: Iterable[Array]) -> Fit:
    """Each channel's least and greatest value in these images."""
    ranges = np.array([_range_of(batch.reshape(-1, *batch.shape[-3:])) for batch in batches])
    ranges = ranges[np.isfinite(ranges).all(axis=(1, 2))]
    ends = [ranges[:, 0].min(axis=0, initial=np.inf), ranges[:, 1].max(axis=0, initial=-np.inf)]
    return {"range": Packed.of(np.array(ends))}


def _range_of(images: Array) -> Array:
    return np.array([images.min(axis=(0, 2, 3)), images.max(axis=(0, 2, 3))], np.float32)


class Pixels(BuiltIn):
    """A tensor that is no image, or is not finite, goes losslessly."""

    fit_keys = ("range",)

    @abstractmethod
    def write(self, pixels: Array) -> Parts:
        """The parts for uint8 images, by sample, channel, line and column."""

    @abstractmethod
    def read(self, parts: Mapping[str, Array], shape: Sequence[int]) -> Array:
        """Those images again. `shape` has their four axes."""

    def encode(self, values: Array) -> Parts:
        if not is_image(values.shape):
            return Lossless().encode(values)
        images = values.reshape(-1, *values.shape[-3:])
        low, high = _range_of(images)
        if self.fit and (known := self.fit["range"].array()).shape == (2, len(low)):
            low = np.minimum(low, known[0])
            high = np.maximum(high, known[1])
        with np.errstate(all="ignore"):
            step = np.where(high > low, (high - low) / 255, 1).astype(np.float32)
            if not np.isfinite([low, high, step, 1 / step]).all():
                return Lossless().encode(values)
        levels = images - (low - step / 2)[:, None, None]  # The cast rounds down.
        levels *= 1 / step[:, None, None]
        return {"range": np.array([low, step])} | self.write(levels.astype(np.uint8))

    def decode(self, parts: Mapping[str, Array], shape: Sequence[int]) -> Array:
        if "range" not in parts:
            return Lossless().decode(parts, shape)
        low, step = parts["range"].reshape(2, shape[-3], 1, 1)
        values = self.read(parts, (1, *shape)[-4:]).astype(np.float32, order="C")
        values *= step
        values += low
        return values


class Uint8(Pixels):
    """Each pixel as its difference from its neighbours, and red and blue as those from green."""

    family = "uint8"

    def write(self, pixels: Array) -> Parts:
        if pixels.shape[1] == 3:
            pixels[:, ::2] -= pixels[:, 1:2]
        zero = np.uint8(0)
        differences = np.diff(np.diff(pixels, axis=3, prepend=zero), axis=2, prepend=zero)
        return {"pixels": compress(differences.swapaxes(0, 1))}

    def read(self, parts: Mapping[str, Array], shape: Sequence[int]) -> Array:
        count, channels, height, width = shape
        source = Expansion(parts["pixels"])
        differences = source.take(count * channels * height * width)
        source.finish()
        pixels = differences.reshape(channels, count, height, width).swapaxes(0, 1)
        pixels = pixels.cumsum(axis=2, dtype=np.uint8).cumsum(axis=3, dtype=np.uint8)
        if channels == 3:
            pixels[:, ::2] += pixels[:, 1:2]
        return pixels


class ImageFiles(Pixels):
    """One file for each image. The level is its quality."""

    levels = _QUALITIES
    file_format: ClassVar[str]
    settings: ClassVar[dict[str, Any]]

    def write(self, pixels: Array) -> Parts:
        from PIL import Image

        files = io.BytesIO()
        ends = []
        for channels in pixels:
            bands = [Image.fromarray(channel) for channel in channels]
            image = Image.merge("RGB" if len(bands) == 3 else "L", bands)
            file = io.BytesIO()
            image.save(file, self.file_format, quality=int(self.level), **self.settings)
            files.write(file.getvalue())
            ends.append(files.tell())
        return {"files": np.frombuffer(files.getbuffer(), np.uint8), "ends": np.array(ends, "<i4")}

    def read(self, parts: Mapping[str, Array], shape: Sequence[int]) -> Array:
        from PIL import Image

        count, channels, height, width = shape
        if len(parts["ends"]) != count:
            raise ValueError("it holds another number of images")
        pixels = np.empty(shape, np.uint8)
        for target, file in zip(pixels, np.split(parts["files"], parts["ends"][:-1]), strict=True):
            # Opening reads only the header, so a file of another size is never expanded.
            with Image.open(io.BytesIO(file.tobytes()), formats=[self.file_format]) as image:
                if image.size != (width, height):
                    raise ValueError("an image has another size than its tensor")
                bands = image.convert("RGB" if channels == 3 else "L").split()
                target[...] = list(map(np.asarray, bands))
        return pixels


class Jpeg(ImageFiles):
    """Colour is kept at full resolution: halving it changes more answers than its bytes save.

    The tables are the standard ones. Optimizing them takes a slow device longer than it saves.
    """

    family = "jpeg"
    usual_level = 97.0
    file_format = "JPEG"
    settings: ClassVar[dict[str, Any]] = {"subsampling": 0}


class Webp(ImageFiles):
    """With the quickest of its methods, since a device has to run it."""

    family = "webp"
    usual_level = 98.0
    file_format = "WEBP"
    settings: ClassVar[dict[str, Any]] = {"method": 0}
