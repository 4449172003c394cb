"""Which axis of an example is its batch.

It is the first axis of the first input, unless there is evidence for the second, which is where
torch's sequence layers have it by default. The evidence is the batch that the first such layer was
fed, and the length of the labels. With an input of 100x4x8:

    an LSTM is fed 100x4x8, labels of 4        a batch of 4, on the second axis
    an LSTM is fed 4x100x8, labels of 100      a batch of 100, which the model transposes
    an LSTM is fed 100x4x8, labels of 100      unknown
"""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from partitioner.introspection.templates import Scope, Submodule, map_leaves, tensors_in
from partitioner.tracing import Program, batch_size_of
from partitioner.workloads.definition import Workload
from partitioner.workloads.steps import traced_on_cpu

_IMAGE_AXES = 4
_SEQUENCE_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


class Batch(NamedTuple):
    """`size` is None if it is unknown, and `axis` if no one axis of the input is known to be it."""

    size: int | None
    axis: int | None


UNKNOWN = Batch(None, None)


def find_batch(work: Workload, program: Program | None = None) -> Batch:
    """The example's batch. With no `program`, a model that has sequence layers is traced."""
    if not work.batched:
        return UNKNOWN
    given: Any = next(iter((*work.args, *work.kwargs.values())), None)
    if isinstance(given, PackedSequence):
        return Batch(int(given.batch_sizes[0]), None)
    inputs = (t for t in tensors_in((work.args, work.kwargs)) if t.dim() and len(t))
    example = next(inputs, None)
    if example is None or example.dim() in (1, _IMAGE_AXES):
        return Batch(batch_size_of(work.args, work.kwargs), 0)

    first, second = example.shape[:2]
    layers = [m for m in work.model.modules() if isinstance(m, _SEQUENCE_LAYERS)]
    evidence = _label_lengths(work.labels, first, second)
    if layers:
        evidence.add(_batch_fed(program or _traced(work)))
    sizes = evidence & {first, second}
    if any(map(_is_sequence_first, layers)):
        if first == second:
            return Batch(first, None)
        if not sizes:
            return UNKNOWN
    if len(sizes) > 1:
        return UNKNOWN
    return Batch(first, 0) if sizes <= {first} else Batch(second, 1)


def take_samples(value: Any, batch: Batch, samples: Tensor) -> Any:
    """`value` with the samples of those numbers, in each tensor that has the `batch`."""

    def take(leaf: Any) -> Any:
        axis = _axis_of_samples(leaf, batch)
        return leaf if axis is None else leaf.index_select(axis, samples.to(leaf.device))

    return map_leaves(value, take)


def batched_tensors(value: Any, batch: Batch) -> list[Tensor]:
    """The tensors in `value` that have the `batch`."""
    return [tensor for tensor in tensors_in(value) if _axis_of_samples(tensor, batch) is not None]


def _axis_of_samples(leaf: Any, batch: Batch) -> int | None:
    """Beside a sequence that has the batch second, classes and padding masks have it first."""
    shape = leaf.shape if isinstance(leaf, Tensor) else ()
    return next((a for a in (batch.axis or 0, 0) if shape[a : a + 1] == (batch.size,)), None)


def _label_lengths(labels: Any, first: int, second: int) -> set[int | None]:
    """Labels that run along both axes, flattened or not, do not tell them apart."""
    shapes = (tuple(tensor.shape) for tensor in tensors_in(labels) if tensor.dim())
    return {s[0] for s in shapes if s[:2] != (first, second) and s[0] != first * second}


def _is_sequence_first(layer: nn.Module) -> bool:
    return vars(layer).get("batch_first") is False


def _batch_fed(program: Program) -> int | None:
    """The batch of the first sequence layer. A packed or an unbatched sequence shows none."""
    recording = program.recording
    for action in recording.actions:
        if not isinstance(action.target, Submodule) or not action.is_layer:
            continue
        # A transformer's layer has the layout of the attention inside it.
        parts = action.target.fill(Scope(recording.model, {}, {})).modules()
        layer = next((part for part in parts if isinstance(part, _SEQUENCE_LAYERS)), None)
        if layer is not None:
            shape = recording.values[action.reads[0]].shape
            if len(shape) != (2 if isinstance(layer, nn.RNNCellBase) else 3):
                return None
            return shape[1] if _is_sequence_first(layer) else shape[0]
    return None


def _traced(work: Workload) -> Program:
    with traced_on_cpu(work, "inference") as program:
        return program
