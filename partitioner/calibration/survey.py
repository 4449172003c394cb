"""Measuring the codecs at one cut."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from partitioner.calibration import fitting, ladders
from partitioner.calibration.data import Data
from partitioner.calibration.intervals import Floats
from partitioner.calibration.meter import Meter
from partitioner.calibration.rig import Rig
from partitioner.core.calibration import Change, Choice, CodedTensor
from partitioner.core.fits import Fit
from partitioner.core.graph import Tensor
from partitioner.core.profile import Mode
from partitioner.execution import SMALLEST_ENCODED_BYTES
from partitioner.runtime import LOSSLESS, Coder, Coding, TracedWorkload
from partitioner.wire import FAMILIES, FLOAT_BYTES, Codec, family_of, is_image
from partitioner.workloads import Workload

# Where the search starts, for each family that has levels.
STARTS = {family: kind.usual_level for family, kind in FAMILIES.items() if kind.levels}
_FOR_IMAGES = ("uint8", "jpeg", "webp")
# The default set's codecs that have no level.
_UNNAMED = (LOSSLESS, "uint8")
# The baseline that readers know is measured even where it cannot win.
_BASELINE = "jpeg"
# A rough trial takes about this many samples, and a fit takes as many others.
_ROUGH_SAMPLES = 32
_FEWEST_ROUGH_CALLS = 4
# A transform does too well on the calls that it was fitted to. If those are more than this share
# of all, it is measured on the others only.
_MOST_FITTED_SHARE = 0.25
# A bound is about half as much again as its change, so rough trials aim at this share of a budget.
_ROUGH_AIM = 0.65
# A rough change of up to this many times the budget may yet keep within it.
_NEAR_ENOUGH = 1.5
# In training, the gradient's codec gets this share of what rough trials aim at.
_GRADIENT_SHARE = 1 / 3
# A codec is measured if it sends at most this many times what the cut's best one does.
_WORTH_MEASURING = 1.6
# A transform takes longer than a step, so it has to send less than this share of that.
_WORTH_TRANSFORMING = 0.9
# For those who would trade more, one level is measured at about this many times the budget.
_COARSE = 5.0


class Pair(NamedTuple):
    """The codecs of tensors and of their gradients. A family's name leaves the level open."""

    value: str
    gradient: str = LOSSLESS


class Survey:
    """`fits` gathers what the codecs learn. `say` hears what is being done."""

    def __init__(
        self,
        traced: TracedWorkload,
        mode: Mode,
        cut: str,
        data: Data,
        own: Mapping[str, Codec],
        fits: Mapping[str, Fit],
        say: Callable[[str], None],
    ) -> None:
        self.fits = dict(fits)
        self._device = traced.device
        self._cut = cut
        self._data = data
        self._own = own
        self._say = say
        self._rig = Rig(traced, mode, cut, keeps_heads=data.is_repeatable)
        division = self._rig.first
        crossing = {name: division.described(name) for name in division.up}
        self._floating = [t for t in crossing.values() if t.dtype in FLOAT_BYTES and not t.is_label]
        self._tensors = [t for t in self._floating if t.size_bytes >= SMALLEST_ENCODED_BYTES]
        self._images = [t for t in self._tensors if _is_an_image_input(t, traced.work)]
        self._exact = {crossing[name].name for name in division.exact if name in crossing}
        self._has_gradients = mode == "training" and any(t.needs_gradient for t in self._floating)
        samples = max(call.samples for call in data.calls)
        self._rough_count = max(_FEWEST_ROUGH_CALLS, _ROUGH_SAMPLES // samples)
        self._fitted_count = min(self._rough_count, len(data.calls) // 2)
        self._rough: dict[Pair, Choice] = {}

    def choices(self, wanted: Sequence[Pair], budget: float, to_beat_bytes: float) -> list[Choice]:
        """Measure those of the `wanted` that suit this cut, and that could win.

        The search for levels is given up if none seems to send less than `to_beat_bytes` within
        the `budget`. Codecs that the user has named with their level are still measured.
        """
        pairs = [self._with_gradient_level(p, budget) for p in wanted if self._prepare(p.value)]
        fixed = [pair for pair in pairs if pair.value not in STARTS]
        starts = {pair: self._start(pair, budget) for pair in pairs if pair.value in STARTS}
        tried = {pair: self._try_roughly(_at(pair, level)) for pair, level in starts.items()}
        sizes = {pair: choice.size_bytes for pair, choice in tried.items()}
        # A codec that cannot keep within the budget at all is no reason to pass over another.
        keeping = {p: sizes[p] for p in tried if tried[p].change.measured <= _NEAR_ENOUGH * budget}
        least_bytes = min(keeping.values(), default=math.inf)
        if starts and to_beat_bytes <= least_bytes and to_beat_bytes < math.inf:
            named = (self._measure(pair) for pair in fixed if pair.value not in _UNNAMED)
            return [choice for choice in named if choice.tensors]
        step_bytes = min((keeping[p] for p in keeping if p.value == "step"), default=math.inf)
        found: list[Choice] = []
        for pair, start in starts.items():
            is_worth = sizes[pair] <= _WORTH_MEASURING * least_bytes or pair.value == _BASELINE
            if pair.value == "transform" and sizes[pair] > _WORTH_TRANSFORMING * step_bytes:
                is_worth = False
            if is_worth:
                is_best = sizes[pair] * _WORTH_TRANSFORMING <= least_bytes
                found += self._ladder(
                    pair, start, budget, coarse=is_best or pair.value == _BASELINE
                )
        found += map(self._measure, fixed)
        return [choice for choice in found if choice.tensors]

    def _ladder(self, pair: Pair, start: float, budget: float, *, coarse: bool) -> Iterator[Choice]:
        levels = FAMILIES[pair.value].levels
        measured = ladders.climb(levels, start, budget, lambda own: self._measure(_at(pair, own)))
        last = max(measured, key=levels.__getitem__)
        level = ladders.level_for(levels, last, _COARSE * budget / measured[last].change.bound)
        if coarse and levels[level] > levels[last]:
            measured[level] = self._measure(_at(pair, level))
        yield from ladders.guarded(levels, measured).values()

    def _start(self, pair: Pair, budget: float) -> float:
        return ladders.rough_level(
            FAMILIES[pair.value].levels,
            STARTS[pair.value],
            _ROUGH_AIM * budget,
            lambda level: self._try_roughly(_at(pair, level)).change.measured,
        )

    def _with_gradient_level(self, pair: Pair, budget: float) -> Pair:
        family = pair.gradient
        if family not in STARTS or not self._has_gradients:
            return pair if self._has_gradients else Pair(pair.value)
        # With lossless values, a gradient leaves out what a ReLU discards, as it does with `signs`.
        level = ladders.rough_level(
            FAMILIES[family].levels,
            STARTS[family],
            _GRADIENT_SHARE * _ROUGH_AIM * budget,
            lambda level: self._try_roughly(Pair(LOSSLESS, f"{family}:{level:g}")).change.measured,
        )
        return Pair(pair.value, f"{family}:{level:g}")

    def _prepare(self, codec: str) -> bool:
        """Fit the codec if it needs that. Returns whether it suits any tensor here."""
        family = family_of(codec)
        calls = self._data.calls
        if family in _FOR_IMAGES:
            for tensor in self._suited(codec):
                if "range" not in (fit := self.fits.get(tensor.name, {})):
                    self.fits[tensor.name] = fit | fitting.image_range(self._rig, calls, tensor)
        elif family == "transform" and self._data.is_repeatable:
            self._say("fitting a transform")
            tensors = [t for t in self._tensors if t.name not in self._exact]
            tensors = [t for t in tensors if "matrix" not in self.fits.get(t.name, {})]
            last = calls[-self._fitted_count :]
            for name, fit in fitting.transforms(self._rig, self._data.gauge, last, tensors).items():
                self.fits[name] = self.fits.get(name, {}) | fit
        return bool(self._suited(codec))

    def _suited(self, codec: str) -> list[Tensor]:
        family = family_of(codec)
        if codec in self._own:
            return self._floating  # It may be there for privacy, so it gets the smallest too.
        if family == LOSSLESS:
            return self._tensors
        if family in _FOR_IMAGES:
            return self._images
        rounded = [t for t in self._tensors if t.name not in self._exact]
        if family == "transform":
            return [t for t in rounded if "matrix" in self.fits.get(t.name, {})]
        return [t for t in rounded if t.needs_gradient] if family == "signs" else rounded

    def _try_roughly(self, pair: Pair) -> Choice:
        if pair not in self._rough:
            observed, tensors = self._run(pair, self._rough_count)
            change = self._data.gauge.rough_change(observed)
            self._rough[pair] = Choice(self._cut, tensors, Change(change, 0, 0, change))
        return self._rough[pair]

    def _measure(self, pair: Pair) -> Choice:
        observed, tensors = self._run(pair, len(self._data.calls))
        if pair == (LOSSLESS, LOSSLESS):
            return Choice(self._cut, tensors, Change(0.0, 0.0, 0.0, 0.0))
        return Choice(self._cut, tensors, self._data.gauge.change(observed))

    def _run(self, pair: Pair, count: int) -> tuple[list[Floats], tuple[CodedTensor, ...]]:
        """Run the first `count` calls. A tensor that the codec does not suit goes losslessly."""
        values = {t.name: LOSSLESS for t in self._tensors}
        values |= {t.name: pair.value for t in self._suited(pair.value)}
        gradients = {
            t.name: self._gradient_codec(t, pair.gradient)
            for t in self._floating
            if self._has_gradients and t.needs_gradient and t.name in values
        }
        coder = Coder(Coding(codecs=values, gradient_codecs=gradients, fits=self.fits), self._own)
        meter = Meter(coder, self._device)
        calls, references, gauge, _ = self._data
        is_fitted = family_of(pair.value) == "transform"
        if is_fitted and self._fitted_count > _MOST_FITTED_SHARE * len(calls):
            calls = calls[: -self._fitted_count]
        observed: list[Floats] = []
        with self._rig.afresh():
            for number, call in enumerate(calls[:count]):
                self._say(f"{pair.value}, call {number + 1} of {min(count, len(calls))}")
                if pair.value == LOSSLESS and self._data.is_repeatable:
                    self._rig.sent(call, meter)  # The tail would give what it gave unsplit.
                else:
                    output = self._rig.output(call, meter)
                    observed.append(gauge.compare(references[number], output, call))
        tensors = []
        for tensor in self._floating:
            sending = functools.partial(meter.sending, tensor)
            if value := sending(values.get(tensor.name, ""), is_gradient=False):
                gradient = sending(gradients.get(tensor.name, ""), is_gradient=True)
                tensors.append(CodedTensor(tensor.name, value, gradient))
        return observed, tuple(tensors)

    def _gradient_codec(self, tensor: Tensor, wanted: str) -> str:
        """An input's gradient reaches no weight, so the change would not show its rounding."""
        is_exact = tensor.name in self._exact or tensor.producer is None
        return LOSSLESS if is_exact and wanted not in self._own else wanted


def _is_an_image_input(tensor: Tensor, work: Workload) -> bool:
    """Three axes are one image only in a list, as a detector's are, or if there is no batch.

    A batch of one or three sequences has the same shape, and any other batch of them has not.
    """
    shape = tensor.shape or ()
    has_lists = any(isinstance(own, list | tuple) for own in (*work.args, *work.kwargs.values()))
    is_sequence = len(shape) == 3 and work.batched and not has_lists
    return tensor.producer is None and is_image(shape) and not is_sequence


def _at(pair: Pair, level: float) -> Pair:
    return Pair(f"{pair.value}:{level:g}", pair.gradient)
