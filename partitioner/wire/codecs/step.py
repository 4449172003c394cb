"""A uniform step, whose size follows the values' own. It needs nothing from a calibration."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from partitioner.wire.codecs.codec import Array
from partitioner.wire.codecs.entropy import Expansion, planes, read_rows, take_planes, write_rows
from partitioner.wire.codecs.rounding import Rounding, Unfit, as_integers

# A step is a power of two with this many to an octave, so that two bytes say it.
_STEPS_IN_AN_OCTAVE = 8
_LARGEST_EXPONENT = 100 * _STEPS_IN_AN_OCTAVE
# A median is taken of about this many of a token's values.
_MEDIAN_OF = 96
# A shorter row does not pay for the byte that names its class.
_SHORTEST_ROW = 16
# Prediction is tried on a few middle lines of a row, and used if it leaves less than this share.
_TRIED_LINES = 4
_WORTH_PREDICTING = 0.75


class Step(Rounding):
    """The level is the step, as a multiple of the typical size of the values around it.

    For an image's features that is each sample's root mean square. For anything else it is each
    token's median magnitude, which a transformer's few huge channels do not move.
    """

    family = "step"
    usual_level = 0.25

    def to_whole(self, in_steps: Array) -> Array:
        """The numbers to send, for values counted in steps. It may overwrite those."""
        return np.rint(in_steps, out=in_steps)

    def from_whole(self, whole: Array) -> Array:
        """The values that they stand for, in steps."""
        return whole.astype(np.float32)

    def typical_sizes(self, groups: Array, shape: Sequence[int]) -> Array:
        """One for each row of `groups`."""
        if len(shape) >= 4:
            return root_mean_squares(groups)
        magnitudes = np.abs(groups)
        # An odd stride does not fall into step with channels that come in pairs or heads.
        sampled = np.sort(magnitudes[:, :: groups.shape[1] // _MEDIAN_OF | 1], axis=1)
        median = sampled[:, sampled.shape[1] // 2]
        # After a ReLU, most of a token can be zero.
        return np.where(median > 0, median, magnitudes.mean(axis=1))

    def write(self, values: Array) -> Iterator[Array]:
        shape = values.shape
        groups = values.reshape(_group_count(shape), -1)
        sizes = self.typical_sizes(groups, shape)
        exponents = np.rint(_STEPS_IN_AN_OCTAVE * np.log2(np.where(sizes, sizes * self.level, 1)))
        if not np.abs(exponents).max() < _LARGEST_EXPONENT or groups[sizes == 0].any():
            raise Unfit
        exponents = exponents.astype("<i2")
        whole = self.to_whole(groups * _steps(-exponents))
        rows = as_integers(_as_rows(whole.reshape(shape)))
        yield from planes(exponents)
        if len(shape) >= 4:
            yield np.packbits(_predict(rows, shape[-1]))
        yield from write_rows(rows)

    def read(self, source: Expansion, shape: Sequence[int]) -> Array:
        exponents = take_planes(source, _group_count(shape), "<i2")
        values = np.empty(shape, np.float32)
        target = _as_rows(values)
        predicted: Array = []
        if len(shape) >= 4:
            predicted = np.flatnonzero(np.unpackbits(source.take(-(-len(target) // 8))))
        rows = read_rows(source, *target.shape)
        if len(predicted):
            rows[predicted] = rows[predicted].cumsum(axis=1, dtype=np.int32)
        target[...] = self.from_whole(rows)
        groups = values.reshape(len(exponents), -1)
        groups *= _steps(exponents)
        return values


class Signs(Step):
    """Each value goes to the middle of its step, and zero stays apart from the smallest of them.

    So the server sees just where a ReLU gave zero, and leaves those places out of the gradient.
    """

    family = "signs"
    keeps_zeros = True

    def to_whole(self, in_steps: Array) -> Array:
        return np.copysign(np.ceil(np.abs(in_steps)), in_steps)

    def from_whole(self, whole: Array) -> Array:
        values = whole.astype(np.float32)
        return values - np.sign(values) / 2


class Unbiased(Step):
    """For gradients: each value is rounded up or down at random, and is right on average.

    The step is a multiple of the root mean square of the whole tensor. The random numbers are its
    own, so a seeded model draws what it would have drawn.
    """

    family = "unbiased"
    usual_level = 1.0
    takes_sparse_gradients = True

    def typical_sizes(self, groups: Array, shape: Sequence[int]) -> Array:
        return root_mean_squares(groups.reshape(1, -1)).repeat(len(groups))

    def to_whole(self, in_steps: Array) -> Array:
        # Seeded by the values, so that a run can be repeated.
        seed = int(in_steps.view(np.uint32).sum(dtype=np.uint32))
        in_steps += np.random.default_rng(seed).random(in_steps.shape, np.float32)
        return np.floor(in_steps, out=in_steps)


def root_mean_squares(rows: Array) -> Array:
    """That of each row."""
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])


def _steps(exponents: Array) -> Array:
    return np.exp2(exponents / _STEPS_IN_AN_OCTAVE).astype(np.float32)[:, None]


def _group_count(shape: Sequence[int]) -> int:
    """How many steps a tensor has: one for each image, or for each token."""
    return shape[0] if len(shape) >= 4 else math.prod(shape[:-1])


def _as_rows(values: Array) -> Array:
    """The values with a row for each channel, since those of one channel are of like sizes.

    It is a view if `values` is contiguous.
    """
    shape = values.shape
    if len(shape) >= 4:
        rows = values.reshape(shape[0] * shape[1], -1)
    else:
        rows = values.reshape(_group_count(shape), -1).T
    return rows if rows.shape[1] >= _SHORTEST_ROW else values.reshape(1, -1)


def _predict(rows: Array, width: int) -> Array:
    """Leave only each value's difference from the one before, in the rows where that is smaller.

    Returns which rows those are. `width` is the length of a line of the image.
    """
    middle = rows.shape[1] // 2
    tried = rows[:, middle : middle + _TRIED_LINES * width]
    as_they_are = np.abs(tried).sum(axis=1)
    # A difference has a sign, which costs a bit that the results of a ReLU do not need.
    sign_factor = 1 if tried.min() < 0 else 2
    is_predicted = (
        sign_factor * np.abs(np.diff(tried)).sum(axis=1) < _WORTH_PREDICTING * as_they_are
    )
    if 2 * is_predicted.sum() < len(rows) and sign_factor == 2:
        is_predicted[:] = False  # All rows would pay for the sign.
    rows[is_predicted, 1:] = np.diff(rows[is_predicted])
    return is_predicted
