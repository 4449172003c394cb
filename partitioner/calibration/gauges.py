"""Ways to say how far a compressed call is from the unsplit one. `answers` has some more."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from partitioner.calibration import intervals
from partitioner.calibration.intervals import Floats
from partitioner.core.calibration import Change, Measure
from partitioner.core.errors import PartitionerError, first_line
from partitioner.introspection.places import detached_copy
from partitioner.introspection.templates import tensors_in
from partitioner.workloads import Call

Metric = Callable[[Any, Any], Any]
# About this many of a gradient's values are kept, evenly spaced.
_GRADIENT_VALUES = 2**19
# What a NaN or an infinity counts as, which is far over any budget.
_RUINED = 1e3


class Gauge(ABC):
    """An `output` is what the model returns or, in training, a list of the weights' gradients."""

    measure: Measure

    @abstractmethod
    def reference(self, output: Any, call: Call) -> Any:
        """What is kept of the unsplit model's output."""

    @abstractmethod
    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        """One number for each answer."""

    def change(self, observed: Sequence[Floats]) -> Change:
        """What the numbers of all calls come to."""
        return intervals.change_of_means(observed)

    def rough_change(self, observed: Sequence[Floats]) -> float:
        """An estimate from a few calls, for choosing what to measure."""
        return float(np.abs(np.concatenate(observed)).mean())

    def projection(self, output: Any, generator: torch.Generator) -> torch.Tensor:
        """A random mix of what matters in the output. Its gradient shows what that depends on."""
        floats = [t for t in tensors_in(output) if t.requires_grad]
        mixes = (random_mix(t / t.detach().norm().clamp(min=1e-30), generator) for t in floats)
        return sum(mixes, torch.zeros(()))


class RelativeError(Gauge):
    """That of the output tensor that is furthest off. For integers, the share that differ."""

    measure = "error"

    def __init__(self, *, jumps: bool) -> None:
        """An output `jumps` if it holds decisions, such as classes or which boxes are kept."""
        self._jumps = jumps

    def reference(self, output: Any, call: Call) -> Any:
        return [tensor.detach().to("cpu", copy=True) for tensor in plain_tensors(output)]

    def change(self, observed: Sequence[Floats]) -> Change:
        return intervals.change_of_means(observed, jumps=self._jumps)

    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        found = plain_tensors(output)
        errors = map(_relative_error, reference, found) if len(found) == len(reference) else [1.0]
        return _for_each_sample(np.max([0.0, *errors]), call)


class MetricDrop(Gauge):
    """How much lower `metric(output, labels)` is. With no labels, it gets the unsplit output."""

    measure = "metric"

    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def _value(self, output: Any, labels: Any) -> float:
        try:
            return float(self._metric(output, detached_copy(labels)))
        except Exception as error:
            raise PartitionerError(
                f"metric(output, labels) failed to give one number: {first_line(error)}"
            ) from error

    def reference(self, output: Any, call: Call) -> Any:
        labels = detached_copy(output) if call.labels is None else call.labels
        value = self._value(output, labels)
        if not np.isfinite(value):
            raise PartitionerError(f"The metric is {value} for the unsplit model.")
        return labels, value

    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        labels, value = reference
        return _for_each_sample(value - self._value(output, labels), call)

    def change(self, observed: Sequence[Floats]) -> Change:
        # A metric that counts, as accuracy does, gives itself away by not moving at all in a call.
        return intervals.change_of_means(observed, jumps=not all(own.any() for own in observed))


class GradientAngle(Gauge):
    """One less the cosine between the two gradients of all weights."""

    measure = "gradient"

    def reference(self, output: Any, call: Call) -> Any:
        if not output:
            raise PartitionerError("The model has no weights that train.")
        kept = _thinned(output)
        if not kept.isfinite().all():
            raise PartitionerError(
                "The unsplit model's gradient is not finite for some of the data."
            )
        return kept

    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        found = _thinned(output).double()
        if not found.any() and not reference.any():
            return _for_each_sample(0.0, call)
        cosine = torch.cosine_similarity(found, reference.double(), dim=0, eps=1e-60)
        return _for_each_sample(1 - float(cosine), call)


def plain_tensors(output: Any) -> list[torch.Tensor]:
    """The output's tensors. A quantized one is given as the values that it stands for.

    Each is given once, though Hugging Face's outputs hold theirs as items and as attributes too.
    """
    return [t.dequantize() if t.is_quantized else t for t in dict.fromkeys(tensors_in(output))]


def holds_integers(tensor: torch.Tensor) -> bool:
    """Booleans count too."""
    return not (tensor.is_floating_point() or tensor.is_complex())


def _thinned(gradients: list[torch.Tensor]) -> torch.Tensor:
    stride = sum(gradient.numel() for gradient in gradients) // _GRADIENT_VALUES | 1
    return torch.cat([g.to_dense().flatten()[::stride].float().cpu() for g in gradients])


def _relative_error(expected: torch.Tensor, found: torch.Tensor) -> float:
    if found.shape != expected.shape:
        return 1.0
    found = found.detach().cpu().to_dense()
    expected = expected.to_dense()
    differs = (found != expected) & ~(found.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if holds_integers(expected):
        return float(differs.double().mean())
    # An infinity that both have, as in a mask, is no part of the size.
    size = expected[expected.isfinite()].abs().double().norm()
    return float((found - expected)[differs].abs().double().norm() / size)


def _for_each_sample(value: float, call: Call) -> Floats:
    return np.full(call.samples, value if np.isfinite(value) else _RUINED)


def random_mix(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The sum of its values, each with a random weight."""
    return (tensor * torch.randn(tensor.shape, generator=generator).to(tensor.device)).sum().cpu()
