"""A uniform step after a transform that a calibration fitted to one tensor of one model.

A tensor is cut into vectors: the channels of a token, or those of a small square of an image. Each
is multiplied by a matrix, which does two things. It stretches the directions that the model's
answer depends on, so that they are rounded more finely. And it turns the result so that its
components are uncorrelated (the Karhunen-Loève transform), which leaves most of them near zero.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from partitioner.core.errors import PartitionerError
from partitioner.core.fits import Fit, Packed
from partitioner.wire.codecs.blas import on_one_thread
from partitioner.wire.codecs.codec import Array
from partitioner.wire.codecs.entropy import Expansion, read_rows, write_rows
from partitioner.wire.codecs.rounding import Rounding, Unfit, as_integers

MOST_COMPONENTS = 1024
# Added to every direction's weight, as a share of their mean: a few samples do not show all that
# matters.
_LEAST_WEIGHT = 0.02
# A component is left out if its spread is less than this share of a step.
_NEGLIGIBLE = 1 / 16


class Transform(Rounding):
    """The level is the step, as a multiple of the spread of the values that it was fitted to."""

    family = "transform"
    usual_level = 0.088
    fit_keys = ("side", "mean", "matrix", "spreads", "unit")

    def __init__(self, level: float | None = None, fit: Fit | None = None) -> None:
        super().__init__(level, fit)
        if len(self.fit) < len(self.fit_keys):
            raise PartitionerError(
                "The codec transform is fitted by a calibration, and never to gradients. Connect "
                "with a plan that has it; if the plan names it, calibrate and plan again."
            )
        side, unit = (self.fit[key].array().item() for key in ("side", "unit"))
        is_finite = all(np.isfinite(own.array()).all() for own in self.fit.values())
        if not (is_finite and side >= 1 and unit > 0):
            raise PartitionerError("What the transform was fitted to is damaged. Calibrate again.")
        self._side = int(side)
        self._mean = self.fit["mean"].array().reshape(-1, 1)
        size = len(self._mean)
        if size > MOST_COMPONENTS:
            raise PartitionerError(f"A transform has at most {MOST_COMPONENTS} components.")
        step = self.level * unit
        self._matrix = self.fit["matrix"].array().reshape(size, size).astype(np.float32) / step
        self._kept = max(1, int((self.fit["spreads"].array() > _NEGLIGIBLE * step).sum()))
        with on_one_thread():
            self._offset = self._matrix[: self._kept] @ self._mean

    @cached_property
    def key(self) -> str:
        """The name, and what tells this transform from that of another tensor."""
        fitted = b"".join(self.fit[key].data for key in self.fit_keys)
        return f"{self.name}@{hashlib.sha256(fitted).hexdigest()[:8]}"

    @cached_property
    def _inverse(self) -> Array:
        inverse = np.linalg.inv(self._matrix.astype(np.float64))
        return inverse[:, : self._kept].astype(np.float32)

    def write(self, values: Array) -> Iterator[Array]:
        vectors = as_vectors(values, self._side)
        if vectors is None or len(vectors) != len(self._mean):
            raise Unfit
        with on_one_thread():
            components = self._matrix[: self._kept] @ vectors
        components -= self._offset
        return write_rows(as_integers(np.rint(components, out=components)))

    def read(self, source: Expansion, shape: Sequence[int]) -> Array:
        values = np.empty(shape, np.float32)
        components = read_rows(source, self._kept, values.size // len(self._mean))
        with on_one_thread():
            vectors = self._inverse @ components.astype(np.float32)
        vectors += self._mean
        target = _by_vector(values, self._side)
        target[...] = vectors.reshape(target.shape)
        return values


def as_vectors(values: Array, side: int) -> Array | None:
    """A matrix with a column for each vector, or None if squares of that `side` do not fit."""
    if values.ndim == 4 and not any(length % side for length in values.shape[2:]):
        return _by_vector(values, side).reshape(values.shape[1] * side**2, -1)
    return _by_vector(values, side) if values.ndim in (2, 3) else None


def _by_vector(values: Array, side: int) -> Array:
    """A view whose first axes run within a vector, and whose others run over the vectors."""
    if values.ndim != 4:
        return values.reshape(-1, values.shape[-1]).T
    count, channels, height, width = values.shape
    squares = values.reshape(count, channels, height // side, side, width // side, side)
    return squares.transpose(1, 3, 5, 0, 2, 4)


@on_one_thread()
def fit_transform(vectors: Array, gradients: Array | None, side: int) -> Fit:
    """The transform for `vectors` like these. `gradients` are those of the answer, in like form."""
    size = len(vectors)
    mean = vectors.mean(axis=1, dtype=np.float64).astype(np.float32)
    centred = vectors - mean[:, None]
    covariance = (centred @ centred.T).astype(np.float64) / vectors.shape[1]
    stretch = np.eye(size)
    if gradients is not None and gradients.any():
        weights, directions = np.linalg.eigh((gradients @ gradients.T).astype(np.float64))
        stretch = directions * np.sqrt(weights / weights.mean() + _LEAST_WEIGHT) @ directions.T
    variances, turn = np.linalg.eigh(stretch @ covariance @ stretch)
    arrays = {
        "side": np.array(side, np.float32),
        "mean": mean,
        "matrix": (turn.T @ stretch)[::-1].astype(np.float16),
        "spreads": np.sqrt(variances.clip(min=0))[::-1].astype(np.float32),
        "unit": np.array(np.sqrt(covariance.trace() / size) or 1, np.float32),
    }
    return {key: Packed.of(array) for key, array in arrays.items()}
