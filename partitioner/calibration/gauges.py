"""The four ways to say how far a compressed call is from the unsplit one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from partitioner.calibration import intervals
from partitioner.calibration.intervals import Floats
from partitioner.core.calibration import Change, Measure
from partitioner.core.errors import PartitionerError, first_line
from partitioner.introspection.places import detached_copy
from partitioner.introspection.templates import tensors_in
from partitioner.workloads import Call, Workload

Metric = Callable[[Any, Any], Any]
# Only the best few classes can overtake the first, so only their scores are kept.
_RIVALS = 16
# The classes whose order a transform is fitted to keep.
_CLOSE_RIVALS = 4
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
        mixes = (_mix(t / t.detach().norm().clamp(min=1e-30), generator) for t in floats)
        return sum(mixes, torch.zeros(()))


class _Top(NamedTuple):
    classes: torch.Tensor
    leads: torch.Tensor


class Answers(Gauge):
    """The top class or token at each position. Each answer's number is its reach."""

    measure = "answers"

    def _rows(self, output: Any, call: Call) -> torch.Tensor:
        """A row of scores for each answer, or the answers themselves. Padding is left out."""
        found = _answering(output)
        if len(found) != 1:
            raise PartitionerError(
                f"The model gives {len(found)} tensors, so it has no one answer. Name one with "
                "--outputs, or pass a metric."
            )
        scores = found[0]
        if not scores.is_floating_point():
            scores = scores[..., None]
        elif scores.dim() > 2 and _has_classes_second(scores, call.labels):
            scores = scores.movedim(1, -1)
        mask = call.kwargs.get("attention_mask")
        if torch.is_tensor(mask) and mask.shape == scores.shape[:-1]:
            scores = scores[mask.to(scores.device) != 0]
        rows = scores.reshape(-1, scores.shape[-1])
        if rows.is_floating_point() and rows.shape[1] == 1:
            # One logit says yes or no.
            return torch.cat([rows, torch.zeros_like(rows)], dim=1)
        return rows

    def reference(self, output: Any, call: Call) -> Any:
        rows = self._rows(output, call)
        if not rows.is_floating_point():
            return rows.cpu().clone()
        # A stable order, so that of equal scores the first is the answer, as for argmax.
        top = rows.float().topk(min(_RIVALS, rows.shape[1]))
        classes = torch.cat([rows.argmax(1, keepdim=True), top.indices], dim=1)
        return _Top(classes.cpu(), (top.values[:, :1] - top.values).cpu())

    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        rows = self._rows(output, call)
        if not isinstance(reference, _Top):
            if rows.shape != reference.shape:
                return np.zeros(len(reference))
            return np.where((rows.cpu() == reference).all(1).numpy(), np.inf, 0.0)
        if len(rows) != len(reference.classes):
            return np.zeros(len(reference.classes))
        scores = rows.gather(1, reference.classes.to(rows.device)).float().cpu()
        lost = reference.leads - (scores[:, :1] - scores[:, 1:])
        reaches = torch.where(lost > 0, reference.leads / lost, torch.inf).amin(1).double()
        is_same = (rows.argmax(1).cpu() == reference.classes[:, 0]) & ~scores.isnan().any(1)
        return torch.where(is_same, reaches.clamp(min=1 + 1e-9), reaches.clamp(max=1)).numpy()

    def change(self, observed: Sequence[Floats]) -> Change:
        return intervals.change_of_answers(observed)

    def rough_change(self, observed: Sequence[Floats]) -> float:
        return intervals.rough_change_of_answers(observed)

    def projection(self, output: Any, generator: torch.Generator) -> torch.Tensor:
        rows = self._rows(output, Call((), {}, None, 0))
        best = rows.topk(min(_CLOSE_RIVALS, rows.shape[1])).values
        return _mix(best - best.float().mean(1, keepdim=True), generator)


class RelativeError(Gauge):
    """That of the output tensor that is furthest off. For integers, the share that differ."""

    measure = "error"

    def reference(self, output: Any, call: Call) -> Any:
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors_in(output)]

    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        found = tensors_in(output)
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


class GradientAngle(Gauge):
    """One less the cosine between the two gradients of all weights."""

    measure = "gradient"

    def reference(self, output: Any, call: Call) -> Any:
        if not output:
            raise PartitionerError("The model has no weights that train.")
        stride = sum(gradient.numel() for gradient in output) // _GRADIENT_VALUES | 1
        return torch.cat([g.to_dense().flatten()[::stride].float().cpu() for g in output])

    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        found = self.reference(output, call).double()
        if not found.any() and not reference.any():
            return _for_each_sample(0.0, call)
        cosine = torch.cosine_similarity(found, reference.double(), dim=0, eps=1e-60)
        return _for_each_sample(1 - float(cosine), call)


def choose_gauge(work: Workload, metric: Metric | str | None, output: Any, call: Call) -> Gauge:
    """For inference. `output` is that of the first `call`.

    A regressor's output looks like scores, and its top value may stay while all of them drift. So
    there are answers only where classes as labels, or the name `logits`, say so.
    """
    if callable(metric):
        return MetricDrop(metric)
    if metric not in (None, "answers", "error"):
        raise PartitionerError(
            f"The metric {metric!r} is unknown. Give answers, error or a function."
        )
    if metric is None:
        found = _answering(output)
        labels = (call.labels, work.labels)
        has_classes = any(torch.is_tensor(own) and not own.is_floating_point() for own in labels)
        has_logits = hasattr(output, "logits") or (isinstance(output, dict) and "logits" in output)
        is_scored = len(found) == 1 and found[0].dim() > 1 and found[0].shape[-1] > 1
        are_integers = len(found) == 1 and not found[0].is_floating_point()
        if not (are_integers or (is_scored and (has_classes or has_logits))):
            return RelativeError()
    return RelativeError() if metric == "error" else Answers()


def _answering(output: Any) -> list[torch.Tensor]:
    """The output's tensors, apart from a loss beside the scores."""
    found = tensors_in(output)
    return [tensor for tensor in found if tensor.dim()] or [tensor[None] for tensor in found]


def _has_classes_second(scores: torch.Tensor, labels: Any) -> bool:
    """As in a segmentation, where tokens' scores have them last."""
    if torch.is_tensor(labels) and labels.shape != scores.shape[:-1]:
        return bool(labels.shape == (scores.shape[0], *scores.shape[2:])) or scores.dim() > 3
    return scores.dim() > 3


def _relative_error(expected: torch.Tensor, found: torch.Tensor) -> float:
    if found.shape != expected.shape:
        return 1.0
    found = found.detach().cpu().to_dense()
    expected = expected.to_dense()
    differs = (found != expected) & ~(found.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return float(differs.double().mean())
    # An infinity that both have, as in a mask, is no part of the size.
    size = expected[expected.isfinite()].abs().double().norm()
    return float((found - expected)[differs].abs().double().norm() / size)


def _for_each_sample(value: float, call: Call) -> Floats:
    return np.full(call.samples, value if np.isfinite(value) else _RUINED)


def _mix(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return (tensor * torch.randn(tensor.shape, generator=generator).to(tensor.device)).sum().cpu()
