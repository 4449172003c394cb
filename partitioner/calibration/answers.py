"""Gauges that count changed answers, and the choice of a gauge for a model.

Each answer's number is its reach, as `intervals` explains. That takes scores that an error moves
in proportion. A probability near 1 hardly moves until it is about to fall, so probabilities are
turned back into logits first.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from partitioner.calibration import intervals
from partitioner.calibration.gauges import (
    Gauge,
    Metric,
    MetricDrop,
    RelativeError,
    holds_integers,
    plain_tensors,
    random_mix,
)
from partitioner.calibration.intervals import Floats
from partitioner.core.calibration import Change
from partitioner.core.errors import PartitionerError
from partitioner.tracing import Signature
from partitioner.workloads import Call, Workload

# Only the best few classes can overtake the first, so only their scores are kept.
_RIVALS = 16
# The classes whose order a transform is fitted to keep.
_CLOSE_RIVALS = 4
# Probabilities in bfloat16 sum to 1 within this.
_SUM_TOLERANCE = 0.02


class Answers(Gauge):
    """The output's `class_axis` runs over the classes. With None, each value is an answer."""

    measure = "answers"

    def __init__(self, signature: Signature, class_axis: int | None) -> None:
        self._signature = signature
        self._class_axis = class_axis

    def change(self, observed: Sequence[Floats]) -> Change:
        return intervals.change_of_answers(observed)

    def rough_change(self, observed: Sequence[Floats]) -> float:
        return intervals.rough_change_of_answers(observed)

    def _rows(self, output: Any, call: Call | None = None) -> torch.Tensor:
        """A row for each answer. What the `call` marks as padding is left out."""
        scores = _only_tensor(output)
        axis = self._class_axis
        scores = scores[..., None] if axis is None else scores.movedim(axis, -1)
        inputs = self._signature.by_name(call.args, call.kwargs) if call else {}
        mask = inputs.get("attention_mask")
        if torch.is_tensor(mask) and mask.shape == scores.shape[:-1][: mask.dim()]:
            scores = scores[mask.to(scores.device) != 0]
        return scores.reshape(-1, scores.shape[-1])


class GivenAnswers(Answers):
    """Integers, which have no scores: each is the same or not."""

    def reference(self, output: Any, call: Call) -> Any:
        return self._rows(output, call).to("cpu", copy=True)

    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        rows = self._rows(output, call).cpu()
        if rows.shape != reference.shape:
            return np.zeros(max(len(rows), len(reference)))
        return np.where((rows == reference).all(1).numpy(), np.inf, 0.0)


class ScoredAnswers(Answers):
    """Scores are probabilities if those of every reference are: one call's may just look so."""

    def __init__(self, signature: Signature, class_axis: int | None) -> None:
        super().__init__(signature, class_axis)
        self._are_probabilities = True
        self._sum_to_one = class_axis is not None

    @abstractmethod
    def _kept(self, rows: torch.Tensor) -> Any:
        """What is kept of the unsplit model's rows."""

    def reference(self, output: Any, call: Call) -> Any:
        rows = self._rows(output, call)
        if rows.isnan().any():
            raise PartitionerError("The unsplit model gives NaN for some of the data.")
        self._are_probabilities = self._are_probabilities and not ((rows < 0) | (rows > 1)).any()
        self._sum_to_one = self._are_probabilities and self._sum_to_one and _sums_to_one(rows, 1)
        return self._kept(rows)

    def _logits(self, scores: torch.Tensor) -> torch.Tensor:
        """The scores as they were before any softmax or sigmoid."""
        if not self._are_probabilities:
            return scores.float()
        limits = torch.finfo(scores.dtype)
        inside = scores.double().clamp(limits.tiny, 1 - limits.eps)
        return inside.log() if self._sum_to_one else inside.logit()


class _Top(NamedTuple):
    """In each row, the answer and then the best classes in their order."""

    classes: torch.Tensor
    scores: torch.Tensor


class TopClass(ScoredAnswers):
    """The top class or token at each position."""

    def _kept(self, rows: torch.Tensor) -> _Top:
        best = rows.float().topk(min(_RIVALS, rows.shape[1])).indices
        # Of equal scores, argmax takes the first, and topk any.
        classes = torch.cat([rows.argmax(1, keepdim=True), best], dim=1)
        return _Top(classes.cpu(), rows.gather(1, classes).cpu())

    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        rows = self._rows(output, call)
        if len(rows) != len(reference.classes):
            return np.zeros(max(len(rows), len(reference.classes)))
        before = self._logits(reference.scores)
        after = self._logits(rows.gather(1, reference.classes.to(rows.device)).cpu())
        is_same = (rows.argmax(1).cpu() == reference.classes[:, 0]) & ~after.isnan().any(1)
        return _reaches(before[:, :1] - before[:, 1:], after[:, :1] - after[:, 1:], is_same)

    def projection(self, output: Any, generator: torch.Generator) -> torch.Tensor:
        rows = self._rows(output)
        best = self._logits(rows.topk(min(_CLOSE_RIVALS, rows.shape[1])).values)
        return random_mix(best - best.mean(1, keepdim=True), generator)


class YesOrNo(ScoredAnswers):
    """Each score is an answer: yes for a logit over 0, or a probability over a half."""

    def _kept(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.to("cpu", copy=True)

    def compare(self, reference: Any, output: Any, call: Call) -> Floats:
        rows = self._rows(output, call).cpu()
        if rows.shape != reference.shape:
            return np.zeros(max(len(rows), len(reference)))
        before = self._logits(reference)
        after = self._logits(rows)
        is_same = ((before > 0) == (after > 0)) & ~after.isnan()
        side = torch.where(before > 0, 1, -1)
        return _reaches(side * before, side * after, is_same[:, 0])

    def projection(self, output: Any, generator: torch.Generator) -> torch.Tensor:
        return random_mix(self._logits(self._rows(output)), generator)


def _reaches(leads: torch.Tensor, leads_left: torch.Tensor, is_same: torch.Tensor) -> Floats:
    """Each answer has a row, with its lead over each rival without and with the codec."""
    lost = leads - leads_left
    reaches = torch.where(lost > 0, leads / lost, torch.inf).amin(1).double()
    return torch.where(is_same, reaches.clamp(min=1 + 1e-9), reaches.clamp(max=1)).numpy()


def choose_gauge(work: Workload, metric: Metric | str | None, output: Any, call: Call) -> Gauge:
    """For inference. `output` is that of the `call`.

    A regressor's output looks like scores, and its top value may stay while all of them drift. So
    there are answers only where classes as labels, or the name `logits`, say so.
    """
    if callable(metric):
        return MetricDrop(metric)
    if metric not in (None, "answers", "error"):
        raise PartitionerError(
            f"The metric {metric!r} is unknown. Give answers, error or a function."
        )
    labels = call.labels if torch.is_tensor(call.labels) else None
    if metric == "error" or (metric is None and not _has_answers(output, labels)):
        decides = work.postprocess is not None or any(map(holds_integers, plain_tensors(output)))
        return RelativeError(jumps=decides)
    signature = Signature.of(work.model)
    scores = _only_tensor(output)
    if holds_integers(scores):
        return GivenAnswers(signature, None)
    axis = _class_axis(scores, labels, call.samples)
    if axis is None or scores.shape[axis] == 1:
        return YesOrNo(signature, None)
    return TopClass(signature, axis)


def _has_answers(output: Any, labels: torch.Tensor | None) -> bool:
    found = _answering(output)
    if len(found) != 1:
        return False
    (scores,) = found
    if holds_integers(scores):
        return True
    if scores.is_complex() or scores.dim() == 1 or scores.shape[-1] == 1:
        return False
    if labels is not None and labels.shape == scores.shape:
        return False  # A label for each score may be a regressor's, or a multi-label head's.
    if hasattr(output, "logits") or (isinstance(output, dict) and "logits" in output):
        return True
    if labels is None or not holds_integers(labels):
        return False
    # A loader gives classes beside its images even if the model is an autoencoder.
    return labels.dim() == scores.dim() - 1 or bool(_axes_that_fit(scores, labels))


def _class_axis(scores: torch.Tensor, labels: torch.Tensor | None, samples: int) -> int | None:
    """None if each score stands alone, as in a binary or a multi-label head."""
    if scores.dim() == 1:
        return None if len(scores) == samples else 0
    if labels is None:
        return _likely_axes(scores)[0]
    if labels.shape == scores.shape:
        return next((axis for axis in _likely_axes(scores) if _sums_to_one(labels, axis)), None)
    return (_axes_that_fit(scores, labels) or _likely_axes(scores))[0]


def _likely_axes(scores: torch.Tensor) -> tuple[int, int]:
    """A segmentation mostly has its classes second, and tokens have theirs last."""
    return (1, -1) if scores.dim() > 3 else (-1, 1)


def _axes_that_fit(scores: torch.Tensor, labels: torch.Tensor) -> list[int]:
    """Those that leave one row of scores for each label."""
    return [a for a in _likely_axes(scores) if labels.numel() * scores.shape[a] == scores.numel()]


def _sums_to_one(tensor: torch.Tensor, axis: int) -> bool:
    return not ((tensor.float().sum(axis) - 1).abs() > _SUM_TOLERANCE).any()


def _only_tensor(output: Any) -> torch.Tensor:
    found = _answering(output)
    if len(found) != 1:
        raise PartitionerError(
            f"The model gives {len(found)} tensors, so it has no one answer. Name one with "
            "--outputs, or pass a metric."
        )
    return found[0]


def _answering(output: Any) -> list[torch.Tensor]:
    """The output's tensors, apart from a loss beside the scores."""
    found = plain_tensors(output)
    return [tensor for tensor in found if tensor.dim()] or [tensor[None] for tensor in found]
