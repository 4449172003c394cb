"""Running a few samples of the example, whole and in parts, to learn whether parts will do.

Three samples run as one batch under a `Watch`, which proves for any data where they meet. The
first two run as well, to show which numbers come from the batch size and which axes of the output
are the batch's. Then the third runs alone, and the parts' result is compared with the whole's. That
finds what the watch cannot see, such as a weight for each position in the batch.
"""

import itertools
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from partitioner.core.errors import PartitionerError, first_line
from partitioner.core.graph import LABELS
from partitioner.core.profile import Mode
from partitioner.hardware import is_out_of_memory
from partitioner.introspection import internals
from partitioner.introspection.places import ARGUMENTS, rebuild
from partitioner.introspection.sandbox import RandomState
from partitioner.introspection.templates import tensors_in
from partitioner.tracing import Signature, as_loss
from partitioner.workloads.definition import Workload
from partitioner.workloads.microbatches import layouts
from partitioner.workloads.microbatches.counts import input_recipe
from partitioner.workloads.microbatches.draws import NoDraws
from partitioner.workloads.microbatches.layouts import ITEMS, Along, Layout
from partitioner.workloads.microbatches.marks import Marks
from partitioner.workloads.microbatches.watch import Watch
from partitioner.workloads.microbatches.weighting import Weighting

_FEWER = 2
_SAMPLES = 3
# A refused layout costs at most one small step.
_MOST_LAYOUTS = 64
# Relative to the largest value. Other batch sizes get other kernels, and GPUs round to TF32.
_TOLERANCE = 1e-3
_LOOSE_TOLERANCE = 5e-2


@dataclass
class Findings:
    """`coupling` is the reason why micro-batches do not give the whole batch's result."""

    inputs: Layout
    outputs: Layout = field(default_factory=dict)
    weighting: Weighting = field(default_factory=Weighting)
    coupling: str | None = None


def examine(work: Workload, mode: Mode, call: Any, size: int, axis: int) -> Findings:
    """`call` is the example, of `size` samples. The model is in that mode, and in a sandbox."""
    failure: Exception | None = None
    with warnings.catch_warnings():
        # A wrong layout may broadcast where it should fail, and torch's losses warn of that.
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Using a target size")
        for layout in itertools.islice(layouts.possible_layouts(call, size, axis), _MOST_LAYOUTS):
            try:
                return _Trial(work, mode, layout, _few_samples(call, layout, size)).findings()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                failure = failure or error
    cause = f" ({first_line(failure)})" if failure else ""
    raise PartitionerError(
        f"The batch cannot be divided into micro-batches: the step fails with another number of "
        f"samples than the example's {size}{cause}."
    ) from failure


def _few_samples(call: Any, layout: Layout, size: int) -> Any:
    """Samples that repeat are made to differ, by rotating the first input's values."""
    taken = layouts.take(call, layout, size, [k % size for k in range(_SAMPLES)])
    few = rebuild(taken, _copied)
    path, where = next(
        (path, where) for path, where in layout.items() if where is not layouts.WHOLE
    )
    first = layouts.at(few, path)
    if isinstance(where, Along) and isinstance(first, Tensor) and first.dim() > 1:
        samples = first.detach().unbind(where.axis)
        for k, sample in enumerate(samples):
            if any(torch.equal(sample, earlier) for earlier in samples[:k]):
                sample.copy_(sample.roll(k, -1))
    return few


def _copied(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().clone().requires_grad_(leaf.requires_grad)


class _Trial:
    def __init__(self, work: Workload, mode: Mode, layout: Layout, call: Any) -> None:
        self._work = work
        self._is_training = mode == "training"
        self._layout = layout
        self._call = call
        self._random = RandomState()
        self._compiling = False
        self._first_tangle: str | None = None
        self._keeps_activations = False

    def findings(self) -> Findings:
        """Raises the model's own error if it rejects the layout."""
        try:
            fewer, whole, watch = self._watched_runs()
        except _NeedsActivations:
            self._keeps_activations = True
            fewer, whole, watch = self._watched_runs()
        if watch.escape:
            # Libraries peek at masks to take shortcuts, but not when they are being compiled.
            self._compiling = True
            fewer, whole, watch = self._watched_runs()
        found = Findings(self._layout)
        pools = [pool for tensor in tensors_in(whole) if (pool := watch.pool_of(tensor))]
        cause = watch.escape or _tangle(watch, whole) or self._first_tangle
        if self._is_training:
            weighting = Weighting(pools[0].terms if pools else frozenset())
            cause = cause or weighting.conflict
            if not pools:
                cause = cause or "the loss does not take every sample into account"
        else:
            weighting = Weighting()
            found.outputs = _joinable_outputs(fewer, whole, watch)
            if pools:
                cause = cause or f"{pools[0].origin} makes an output that is pooled over the batch"
        found.coupling = (
            cause or self._unseen_input() or self._difference(fewer, whole, found, weighting)
        )
        found.weighting = Weighting(needed=frozenset(watch.counts)) if found.coupling else weighting
        return found

    def _watched_runs(self) -> tuple[Any, Any, Watch]:
        earlier = Watch(self._work.model)
        fewer = self._run(0, _FEWER, earlier)
        # A layer may take its first values from the first batch, which only this run shows.
        self._first_tangle = self._first_tangle or _tangle(earlier, fewer)
        watch = Watch(self._work.model, earlier.numbers, _SAMPLES / _FEWER)
        return fewer, self._run(0, _SAMPLES, watch), watch

    def _part(self, start: int, end: int) -> Any:
        return layouts.take(self._call, self._layout, _SAMPLES, slice(start, end))

    def _run(self, start: int, end: int, watch: Watch | None = None) -> Any:
        """The loss in training, and the output in inference."""
        work = self._work
        call = rebuild(self._part(start, end), _copied)
        args, kwargs = Signature.of(work.model).replaced(work.args, work.kwargs, call[ARGUMENTS])
        if watch:
            self._mark(call, watch, end - start)
        with self._conditions(), watch.watching() if watch else NoDraws():
            output = work.model(*args, **kwargs)
            if watch:
                watch.outside = "the loss" if self._is_training else "postprocess"
            if self._is_training:
                return as_loss(work.loss, call[LABELS]).of(output)
            return work.returned(output)

    @contextmanager
    def _conditions(self) -> Iterator[None]:
        self._random.restore()
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._is_training))
            if not self._keeps_activations:
                hooks = torch.autograd.graph.saved_tensors_hooks(
                    lambda _: None, _missing_activation
                )
                stack.enter_context(hooks)
            if self._compiling:
                thread = threading.current_thread()
                internals.patch(
                    stack,
                    internals.IS_COMPILING,
                    lambda _: True,
                    lambda: threading.current_thread() is thread,
                )
            stack.enter_context(internals.nothing_compiled())
            yield

    def _mark(self, call: Any, watch: Watch, size: int) -> None:
        for path, where in self._used_layout():
            for tensor, marks in _marks_in_order(layouts.at(call, path), where, size):
                watch.mark(tensor, marks, None if where is ITEMS else input_recipe(path))

    def _used_layout(self) -> Iterator[tuple[layouts.Path, Along | layouts.Other]]:
        """Without the entries inside of lists that are divided by their items."""
        for path, where in self._layout.items():
            if not any(self._layout.get(path[:end]) is ITEMS for end in range(len(path))):
                yield path, where

    def _unseen_input(self) -> str | None:
        """Samples in arrays and in Python's numbers have no marks."""
        for path, where in self._used_layout():
            value = layouts.at(self._call, path)
            if where is not layouts.WHOLE and not tensors_in(value):
                return f"{layouts.name_of(path)} is no tensor, so its samples cannot be followed"
        return None

    def _difference(
        self, fewer: Any, whole: Any, found: Findings, weighting: Weighting
    ) -> str | None:
        """How the parts' result differs from the whole's."""
        try:
            last = self._run(_FEWER, _SAMPLES)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"the step fails for a single sample ({first_line(error).rstrip('.')})"
        if not self._is_training:
            try:
                joined = layouts.join([fewer, last], found.outputs)
            except layouts.Unjoinable as error:
                return f"the {error.cause}"
            if not _are_close(tensors_in(joined), tensors_in(whole)):
                return "a sample's output depends on its place in the batch, or on the batch size"
            return None
        parts = weighting.weigh([0, _FEWER, _SAMPLES], self._part)
        losses = {(0, _FEWER): fewer, (_FEWER, _SAMPLES): last, (0, _SAMPLES): whole}
        terms = torch.stack([losses[start, end] * weight for start, end, weight in parts])
        if not _are_close([terms.sum()], [whole.reshape(())]):
            return "a sample's loss depends on its place in the batch, or on the batch size"
        if self._has_own_backward(whole):
            self._keeps_activations = True
            if not _are_close(self._gradients(parts), self._gradients([(0, _SAMPLES, 1.0)])):
                return "a custom backward function or a gradient hook depends on the whole batch"
        return None

    def _has_own_backward(self, loss: Tensor) -> bool:
        """Otherwise the gradients are those of the loss, and need no comparison of their own."""
        if any(any(internals.gradient_hooks(p)) for p in self._work.model.parameters()):
            return True
        seen = set()
        waiting: list[Any] = [loss.grad_fn]
        while waiting:
            node = waiting.pop()
            if isinstance(node, BackwardCFunction):
                return True
            if node is not None and node not in seen:
                seen.add(node)
                waiting.extend(earlier for earlier, _ in node.next_functions)
        return False

    def _gradients(self, parts: list[tuple[int, int, float]]) -> list[Tensor]:
        model = self._work.model
        model.zero_grad()
        for start, end, weight in parts:
            loss = self._run(start, end) * weight
            with NoDraws():
                loss.backward()
        return [p.grad.to_dense() for p in model.parameters() if p.grad is not None]


def _marks_in_order(
    value: Any, where: Along | layouts.Other, size: int
) -> list[tuple[Tensor, Marks]]:
    """The marks of its tensors, if `value` holds `size` samples one after the other."""
    bits = np.array([1 << sample for sample in range(size)], np.uint8)
    if where is ITEMS:
        items = zip(value, bits.repeat(len(value) // size), strict=True)
        return [(tensor, np.array(bit)) for item, bit in items for tensor in tensors_in(item)]
    if not isinstance(value, Tensor):
        return []
    if not isinstance(where, Along):
        return [(value, np.zeros((), np.uint8))]
    rows = bits.repeat(value.shape[where.axis] // size)
    return [(value, rows.reshape(-1, *[1] * (value.dim() - where.axis - 1)))]


def _joinable_outputs(fewer: Any, whole: Any, watch: Watch) -> Layout:
    """Without those that grow with the batch but hold its samples in another order."""
    layout = layouts.output_layout(fewer, whole, (_FEWER, _SAMPLES))

    def is_in_order(path: layouts.Path) -> bool:
        expected = _marks_in_order(layouts.at({"output": whole}, path), layout[path], _SAMPLES)
        return all(
            watch.pool_of(tensor) or not (watch.marks_of(tensor) & ~marks).any()
            for tensor, marks in expected
        )

    return {path: layout[path] for path in filter(is_in_order, layout)}


def _tangle(watch: Watch, result: Any) -> str | None:
    pools = map(watch.pool_of, tensors_in(result))
    return next((pool.tangle for pool in pools if pool and pool.tangle), None)


class _NeedsActivations(Exception):
    """The model runs a backward pass inside its forward pass."""


def _missing_activation(_: Any) -> Tensor:
    raise _NeedsActivations


def _are_close(ones: list[Tensor], others: list[Tensor]) -> bool:
    if [one.shape for one in ones] != [other.shape for other in others]:
        return False
    for one, other in zip(ones, others, strict=True):
        if not one.is_floating_point():
            if not one.is_complex() and not torch.equal(one, other):
                return False
            continue
        is_exact = one.device.type == "cpu" and one.element_size() >= 4
        tolerance = _TOLERANCE if is_exact else _LOOSE_TOLERANCE
        scale = float(other.detach().nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0
        if not torch.allclose(one, other, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True):
            return False
    return True
