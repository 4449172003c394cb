"""Whether a client divides its batches, and what the user must know of that."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.options import AUTO
from partitioner.core.plan import Plan
from partitioner.core.profile import Mode
from partitioner.core.schedule import MOST_MICRO_BATCHES
from partitioner.introspection.looks import Change, Watch
from partitioner.introspection.places import LOSS, rebuild
from partitioner.runtime.client.exchanges import Batch
from partitioner.runtime.client.snapshot import present_looks
from partitioner.runtime.client.splits import Split
from partitioner.runtime.traced import TracedWorkload
from partitioner.tracing import Signature, leaves_by_name
from partitioner.workloads import Splitter, Workload

_MOST_FORMS = 64


class Divided(NamedTuple):
    """Each micro-batch with what its loss is multiplied by, and what joins their outputs."""

    parts: list[tuple[Batch, float]]
    join: Callable[[list[Any]], Any] = lambda outputs: outputs[0]


class MicroBatching:
    """Calls in `mode` run as `count` micro-batches, or as many as the plan has. Others do not.

    Whether that keeps the result is examined for each form of call, such as one with a mask or with
    soft labels, and again after a change to the model or the loss that could matter.
    """

    def __init__(self, traced: TracedWorkload, split: Split, mode: Mode, count: int | None) -> None:
        plan = split.at if isinstance(split.at, Plan) else None
        self._was_chosen = count is None and plan is not None and plan.options.micro_batches == AUTO
        if count is None:
            count = plan.micro_batches if plan else 1
        if type(count) is not int or not 1 <= count <= MOST_MICRO_BATCHES:
            raise PartitionerError(
                f"Cannot run {count!r} micro-batches. Give from 1 to {MOST_MICRO_BATCHES}, or a "
                "plan that was made with micro_batches='auto'."
            )
        self._count = count
        self._mode = mode
        self._traced = traced
        self._splitters: dict[object, Splitter | None] = {}
        if count > 1:
            work = traced.work
            self._signature = Signature.of(work.model)
            self._recording = split.first[mode].program.recording
            self._writes_arguments = bool(split.first[mode].program.overwritten)
            self._settle()
            labels = work.labels if mode == "training" else None
            self._splitter_for((work.args, work.kwargs, labels))

    def divide(self, mode: Mode, batch: Batch) -> Divided:
        """The micro-batches of a call."""
        splitter = None
        if self._count > 1 and mode == self._mode:
            if changes := self._watch.changes():
                if any(map(self._may_matter, changes)):
                    self._splitters.clear()
                self._settle()
            splitter = self._splitter_for(batch)
        if splitter is None:
            return Divided([(batch, 1.0)])
        if mode == "training" and not self._writes_arguments:
            # A step that is broken off may be completed after the caller has refilled its tensors.
            batch = rebuild(batch, lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf)
        parts = splitter.split(*batch, self._count)
        return Divided([((p.args, p.kwargs, p.labels), p.weight) for p in parts], splitter.join)

    def _settle(self) -> None:
        self._watch = Watch(present_looks(self._recording, self._traced.work.loss))

    def _may_matter(self, change: Change) -> bool:
        """State that calls keep does not, and nor does a factor that is warmed up, or a counter."""
        place, old, new = change
        kept = [*self._recording.state, *(own.place for own in self._recording.residents)]
        if place in kept or place.lies_below(kept) or place.keys[-1] == "training":
            return False
        if type(old) is int and place.root == LOSS:
            return True  # It may be an `ignore_index`.
        return not (isinstance(old, int | float) and _form_of(old) == _form_of(new))

    def _splitter_for(self, batch: Batch) -> Splitter | None:
        args, kwargs, labels = batch
        leaves = leaves_by_name({"call": self._signature.by_name(args, kwargs), "labels": labels})
        form = frozenset((name, _form_of(leaf)) for name, leaf in leaves.items())
        if form not in self._splitters:
            if len(self._splitters) >= _MOST_FORMS:
                self._splitters.clear()
            work = replace(self._traced.work, args=args, kwargs=kwargs, labels=labels)
            self._splitters[form] = self._examine(work)
        return self._splitters[form]

    def _examine(self, work: Workload) -> Splitter | None:
        """None if the batch has to stay whole, since nobody asked for another result."""
        try:
            splitter = Splitter(work, self._mode, self._traced.device)
        except PartitionerError as error:
            if not self._was_chosen:
                raise
            _warn_of_whole_batches(str(error))
            return None
        if splitter.coupling and self._was_chosen:
            _warn_of_whole_batches(splitter.coupling)
            return None
        if splitter.coupling:
            what = "gradient accumulation" if self._mode == "training" else "one call for each"
            warnings.warn(
                f"{self._count} micro-batches give what {what} would, and not the whole batch's "
                f"result. {splitter.coupling}",
                stacklevel=2,
            )
        return splitter


def _warn_of_whole_batches(cause: str) -> None:
    warnings.warn(
        "Each batch runs whole, and so takes longer than planned, since micro-batches might change "
        f"the result. {cause}",
        stacklevel=3,
    )


def _form_of(leaf: Any) -> object:
    """What of a value may decide how a batch divides. A factor of zero can hide a term."""
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.dim()
    if isinstance(leaf, int | float):
        return type(leaf), bool(leaf)
    return leaf if isinstance(leaf, str) else type(leaf)
