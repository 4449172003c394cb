"""Which inputs a name means, and which nodes stay on the device to keep them private.

A tensor is private if it may still hold a private input. Only a node that mixes values ends that:
a cast, a normalization or an embedding can be undone, whatever its parameters. With `x` private:

    x ── norm ── conv ── relu ── fc      `norm` and `conv` stay, and `conv`'s output may cross
    x ── conv ── add(x) ── fc ── relu    the sum holds `x`, so `fc` stays too
"""

import math
import re

from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.graph import LOSS, Graph, Tensor, names_labels

EVERY_INPUT = "input"

# Kinds of layers and operations, in lower case and without underscores.
_MIXING_KINDS = re.compile(
    r"""(lazy|parametrized|nondynamicallyquantizable)?
    ( (bi)?linear | conv(transpose)?[123]d | convolution
    | (rnn|rnntanh|rnnrelu|lstm|gru)(cell)?
    | multiheadattention(forward)?
    | r?matmul | mm | bmm | mv | tensordot | addmm | addmv | addbmm | baddbmm | einsum
    )""",
    re.VERBOSE,
)
# These can also hand an operand on, as `addmm(x, a, w)` and `einsum("bc,c->bc", x, w)` do with x.
_MAY_PASS_AN_OPERAND = ("addmm", "addmv", "addbmm", "baddbmm", "einsum")
# How the reason of a tie ends if its nodes share a buffer that they change.
_CHANGING_BUFFER = "which changes"

# Losses whose labels are class probabilities. Binary cross-entropy also trains autoencoders.
_CLASS_LOSSES = re.compile(r"(?<!binary)crossentropy|kldiv")
# Tokens and classes have these. Bytes and 16-bit integers are pixels and sound, as floats are.
_INDEX_DTYPES = ("int32", "int64")
# As many targets as the corners of a quadrilateral have.
_FEW_VALUES = 8
_IMAGE_AXES = 4
# Labels of a third of an image could be one of its colour planes.
_COLOURS = 3


def plain_kind(kind: str) -> str:
    """In lower case and without underscores, so that a layer and its function are spelt alike."""
    return kind.lower().replace("_", "")


def kind_mixes(kind: str) -> bool:
    """Whether a layer or an operation of this kind mixes values, when it has a weight."""
    return bool(_MIXING_KINDS.fullmatch(plain_kind(kind)))


def inputs_named(graph: Graph, name: str) -> list[int]:
    """The input `name` or its parts. `input` means every input, if none is so named."""
    inputs = {i: t for i, t in enumerate(graph.tensors) if t.producer is None}
    named = [i for i, t in inputs.items() if f"{t.name}.".startswith(f"{name}.")]
    if name == EVERY_INPUT:
        every = given_inputs(graph)
        named = [tensor for tensor in named if tensor in every] or every
    if not named:
        known = [t.name for t in inputs.values()]
        raise PartitionerError(
            f"No input is named {name!r}. The inputs are {', '.join(known)}.{suggest(name, known)}"
        )
    return named


def given_inputs(graph: Graph) -> list[int]:
    """The tensors that the caller gives the model: neither labels, nor what the model keeps."""
    others = set(label_inputs(graph))
    for state in graph.states:
        if state.kind == "attribute":
            others.update(state.reads)
    return [i for i, t in enumerate(graph.tensors) if t.producer is None and i not in others]


def label_inputs(graph: Graph) -> list[int]:
    """The labels of a training step. In inference, an input named `labels` is like any other."""
    if not _trains(graph):
        return []
    return [index for index, tensor in enumerate(graph.tensors) if tensor.is_label]


def labels_like(graph: Graph, name: str) -> list[str]:
    """The labels that may be the input `name`, as an autoencoder's or a language model's are.

    Another size or dtype does not rule that out, so these are all but the clear summaries.
    """
    if names_labels(name):
        return []
    inputs = [graph.tensors[tensor] for tensor in _private_inputs(graph, name)]
    loss = graph.nodes[graph.index[LOSS]].kind if LOSS in graph.index else ""
    classifies = bool(_CLASS_LOSSES.search(plain_kind(loss)))
    return [
        labels.name
        for labels in (graph.tensors[tensor] for tensor in label_inputs(graph))
        if not all(_is_summary(labels, tensor, classifies=classifies) for tensor in inputs)
    ]


def _is_summary(labels: Tensor, source: Tensor, *, classifies: bool) -> bool:
    """Whether each sample's labels are a class, a few targets or a score for each class."""
    if labels.shape is None or source.shape is None:
        return labels.size_bytes != source.size_bytes
    # The batch is an input's first axis or, in a sequence, its second. Labels that start with
    # neither may be flattened, and count as those of one sample.
    is_batched = bool(labels.shape) and labels.shape[0] in source.shape[:2]
    sample_count = max(labels.shape[0], 1) if is_batched else 1
    sample_shape = labels.shape[1:] if is_batched else labels.shape
    count, source_count = math.prod(sample_shape), math.prod(source.shape) // sample_count
    are_indices = labels.dtype in _INDEX_DTYPES
    are_alike = are_indices == (source.dtype in _INDEX_DTYPES)

    if count == 0 or source_count == 0:
        return True
    if count == 1:
        return source_count > 1 or not are_alike
    if count <= _FEW_VALUES and 2 * count <= source_count:
        return True
    is_vector = is_batched and count in sample_shape
    if not is_vector or source_count in (1, count):
        return False
    if classifies and not are_indices:
        return True
    # A long vector beside a sequence of its own kind could be a stretch or a channel of it.
    is_image = len(source.shape) >= _IMAGE_AXES
    return (is_image or not are_alike) and _COLOURS * count < source_count


def private_nodes(graph: Graph, name: str) -> list[int]:
    """The nodes that keep the input `name` on the device, and any labels that may be it."""
    if any(node.parameter_bytes is None for node in graph.nodes):
        raise PartitionerError("--private needs parameter sizes. Add a parameter_bytes column.")
    kept = nodes_reached(graph, name)
    for labels in labels_like(graph, name):
        kept.update(private_nodes(graph, labels))
    if names_labels(name) and _trains(graph):
        kept.update(_last_layers(graph))
    return sorted(kept)


def nodes_reached(graph: Graph, name: str) -> set[int]:
    """The nodes that see the input `name` unmixed, in its own call or by way of state."""
    private = set(_private_inputs(graph, name))
    sharing = [state.nodes for state in graph.states]
    sharing += [tie.nodes for tie in graph.ties if tie.reason.endswith(_CHANGING_BUFFER)]
    reached: set[int] = set()
    while True:
        for index, node in enumerate(graph.nodes):
            if index in reached or not private.isdisjoint(node.inputs):
                reached.add(index)
                if not _mixes(graph, index):
                    private.update(graph.products[index])
        # State carries what one node wrote to another, which may run earlier in the next call.
        count = len(private) + len(reached)
        for state in graph.states:
            if not private.isdisjoint(state.writes):
                private.update(state.reads)
        for nodes in sharing:
            if not reached.isdisjoint(nodes):
                reached.update(nodes)
        if len(private) + len(reached) == count:
            return reached


def _trains(graph: Graph) -> bool:
    return LOSS in graph.index or any(tensor.needs_gradient for tensor in graph.tensors)


def _private_inputs(graph: Graph, name: str) -> list[int]:
    if name == EVERY_INPUT:
        return given_inputs(graph)
    if names_labels(name) and not any(tensor.is_label for tensor in graph.inputs):
        # A table, or a loss that takes no labels, has no such input; its last nodes stand in.
        return []
    return inputs_named(graph, name)


def _mixes(graph: Graph, index: int) -> bool:
    """Whether no result of the node holds what it reads."""
    node = graph.nodes[index]
    if node.mixes is not None:
        return node.mixes
    if not node.kind:
        # A table's row is a whole layer or block, and its weights are all that is known of it.
        return node.has_parameters
    if node.kind in _MAY_PASS_AN_OPERAND:
        # A result that holds an operand is as large as it, or a multiple of that.
        made_bytes = sum(graph.tensors[tensor].size_bytes for tensor in graph.products[index])
        read = [graph.tensors[tensor] for tensor in node.inputs]
        if any(tensor.size_bytes and made_bytes % tensor.size_bytes == 0 for tensor in read):
            return False
    return node.has_parameters and kind_mixes(node.kind)


def _last_layers(graph: Graph) -> set[int]:
    """The loss, and the nodes back to the last that mixes: their gradients show the labels."""
    exposed = {graph.index.get(LOSS), *(graph.tensors[t].producer for t in graph.outputs)}
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        if index in exposed and (node.name == LOSS or not _mixes(graph, index)):
            read = (graph.tensors[tensor] for tensor in node.inputs)
            exposed.update(t.producer for t in read if t.needs_gradient)
    return {index for index in exposed if index is not None}
