"""Dividing each step's batch into micro-batches, and putting their outputs together."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import LABELS
from partitioner.core.profile import Mode
from partitioner.introspection import internals
from partitioner.introspection.modules import own_tensors
from partitioner.introspection.places import ARGUMENTS
from partitioner.introspection.sandbox import Sandbox, collector_paused
from partitioner.tracing import Recording, Signature, as_arguments
from partitioner.workloads.batches import find_batch
from partitioner.workloads.definition import Workload, as_workload
from partitioner.workloads.microbatches import layouts
from partitioner.workloads.microbatches.trial import examine
from partitioner.workloads.placement import place
from partitioner.workloads.steps import enter_mode, trace_step


class MicroBatch(NamedTuple):
    """Consecutive samples of a call. Their loss, times `weight`, is their part of the batch's."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any
    weight: float


class Splitter:
    """Divides the calls of one workload, whose model is on `device`.

    `coupling` is None if micro-batches give the whole batch's result for any data. Otherwise it is
    a sentence that says why they may not, and they are weighted as in gradient accumulation. It
    holds for the model as it is now: after a change such as unfreezing a batch norm, make another.
    """

    def __init__(self, work: Workload, mode: Mode, device: torch.device) -> None:
        work = as_workload(work)
        self._is_training = mode == "training"
        self._signature = Signature.of(work.model)
        with collector_paused(), Sandbox(work.model, work.loss) as sandbox:
            sandbox.remember_random_state(device)
            enter_mode(work, mode, sandbox)
            size, axis = find_batch(work)
            if size is None or axis is None:
                raise PartitionerError(
                    "The batch cannot be divided into micro-batches, because it is not known which "
                    "axis of the input is the batch."
                )
            try:
                program = trace_step(self._smaller(work, size, axis), mode, device, sandbox)
            except PartitionerError:
                # The likeliest layout is wrong, or the example itself is.
                program = trace_step(work, mode, device, sandbox)
            _refuse_state_in_arguments(program.recording)
            found = place(
                self._call(work.args, work.kwargs, work.labels),
                device,
                lambda call: examine(work, mode, call, size, axis),
            )
            state, statistics = _kept_state(program.recording)
        cause = _changing(state) or found.coupling or _changing(statistics)
        self.coupling: str | None = cause and f"{cause[0].upper()}{cause[1:]}."
        self._found = found

    def split(self, args: Any, kwargs: Any, labels: Any, count: int) -> list[MicroBatch]:
        """At most `count` parts of a call, as views, and as even as can be.

        There are fewer if there are fewer samples, or if no label counts in one of them.
        Inference has no use for labels, and its parts have none.
        """
        if count < 1:
            raise PartitionerError(f"A batch cannot be divided into {count} micro-batches.")
        args, kwargs = as_arguments(args, kwargs)
        call = self._call(args, kwargs, labels)
        size = layouts.count_samples(call, self._found.inputs)
        count = min(count, size)
        if count <= 1:
            return [MicroBatch(args, kwargs, call[LABELS], 1.0)]

        @functools.cache
        def part(start: int, end: int) -> Any:
            return layouts.take(call, self._found.inputs, size, slice(start, end))

        bounds = [-(-size * k // count) for k in range(count + 1)]
        batches = []
        for start, end, weight in self._found.weighting.weigh(bounds, part):
            own = part(start, end)
            own_args, own_kwargs = self._signature.replaced(args, kwargs, own[ARGUMENTS])
            batches.append(MicroBatch(own_args, own_kwargs, own[LABELS], weight))
        return batches

    def join(self, outputs: Sequence[Any]) -> Any:
        """The outputs of an inference step's micro-batches, as the whole batch's."""
        return outputs[0] if len(outputs) == 1 else layouts.join(outputs, self._found.outputs)

    def _smaller(self, work: Workload, size: int, axis: int) -> Workload:
        """With two samples, which show its state as well as the whole example does."""
        call = self._call(work.args, work.kwargs, work.labels)
        layout = next(layouts.possible_layouts(call, size, axis), None)
        if layout is None:
            return work
        two = layouts.take(call, layout, size, [0, 1 % size])
        args, kwargs = self._signature.replaced(work.args, work.kwargs, two[ARGUMENTS])
        return replace(work, args=args, kwargs=kwargs, labels=two[LABELS])

    def _call(self, args: Any, kwargs: Any, labels: Any) -> dict[str, Any]:
        named = self._signature.by_name(args, kwargs)
        return {ARGUMENTS: named, LABELS: labels if self._is_training else None}


def _refuse_state_in_arguments(recording: Recording) -> None:
    """The call would change its part of the object, and the caller's would stay as it was."""
    for kept in (*recording.state, *(resident.place for resident in recording.residents)):
        if kept.root == ARGUMENTS:
            raise layouts.undividable(kept.keys[:1], "is changed by the call, as a cache is")


def _kept_state(recording: Recording) -> tuple[list[str], list[str]]:
    """The names of what each call changes and the next one reads, with norms' statistics apart.

    Each micro-batch is a call. What only the very first call sets, such as a cached table, has no
    effect in a recording.
    """
    names = [own.place.name for own in recording.effects if recording.state.get(own.place)]
    names += [own.place.name for own in recording.residents if own.is_read and not own.is_harmless]
    statistics: list[str] = []
    written = (recording.values[slot] for action in recording.actions for slot in action.writes)
    bases = [value if value.base is None else recording.values[value.base] for value in written]
    bases += [recording.values[slot] for slot in recording.changed_buffers]
    changed = {id(value.tensor) for value in bases if value.tensor is not None}
    for path, module in recording.model.named_modules():
        for name, tensor in own_tensors(module).items():
            if id(tensor) in changed:
                changed.remove(id(tensor))
                is_norm = isinstance(module, internals.RunningNorm)
                (statistics if is_norm else names).append(f"{path}.{name}".lstrip("."))
    return [*names, *("a tensor" for _ in changed)], statistics


def _changing(names: list[str]) -> str | None:
    return f"each call changes {names[0]}, which the next one reads" if names else None
