"""How far a private input reaches, and so which nodes stay on the device.

A tensor is private if it may still hold a private input. Only a node that mixes values ends that:
a cast, a normalization or an embedding can be undone, whatever its parameters. With `x` private:

    x ── norm ── conv ── relu ── fc      `norm` and `conv` stay, and `conv`'s output may cross
    x ── conv ── add(x) ── fc ── relu    the sum holds `x`, so `fc` stays too

A row of an embedding stands for one token, and so does whatever is computed from that row alone.
Such a tensor is a lookup, and mixing ends its privacy only once several tokens have been merged:

    x ── embedding ── fc ── lstm ── fc   the first `fc` makes another lookup, so `lstm` stays too
"""

import itertools
import math
import re
from collections import Counter

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import LOSS, Graph, Node, Tensor, names_labels
from partitioner.core.inputs import (
    given_inputs,
    inputs_covered,
    inputs_named,
    is_training,
    label_inputs,
)
from partitioner.core.kinds import is_kind, kind_activates, kind_mixes
from partitioner.core.labels import INDEX_DTYPES, labels_like

# Kinds of layers and operations, in lower case and without underscores.
# These can also hand an operand on, as `addmm(x, a, w)` and `einsum("bc,c->bc", x, w)` do with x.
_MAY_PASS_AN_OPERAND = ("addmm", "addmv", "addbmm", "baddbmm", "einsum")
_LOOKING_UP = re.compile(r".*embedding|onehot|scatter|indexselect")
_MERGING_TOKENS = re.compile(r".*(rnn|lstm|gru|attention|pool).*|sum|mean|a?max")
_RESHAPING = re.compile(r"flatten|view|reshape")
_CONCATENATING = re.compile(r"cat|concat(enate)?|hstack")
# As it is written, because the `Conv1D` of Hugging Face is a linear layer.
_CONVOLUTION = re.compile(r"(?:Lazy|Parametrized)?[Cc]onv(?:Transpose|_transpose)?[123]d")
# The gradients of two classes' scores are opposite, so they are one number, as one score's is.
_BINARY_SCORES = 2


def targets_among_inputs(graph: Graph) -> list[str]:
    """The inputs that serve as labels where none is so named, as in `forward(source, targets)`.

    They are those that join the model's result, unmixed, on its way from the last layer that mixes
    to the loss.
    """
    if LOSS not in graph.index or label_inputs(graph):
        return []
    read: set[int] = set()
    last = last_layers(graph)
    for index, node in reversed(list(enumerate(graph.nodes))):
        is_on_the_way = index in last or not read.isdisjoint(graph.products[index])
        if is_on_the_way and (node.name == LOSS or not _mixes(graph, index)):
            read.update(t for t in node.inputs if not graph.tensors[t].needs_gradient)
    return [graph.tensors[tensor].name for tensor in given_inputs(graph) if tensor in read]


def private_nodes(graph: Graph, name: str) -> list[int]:
    """The nodes that keep the input `name` on the device, and any labels that may be it."""
    if any(node.parameter_bytes is None for node in graph.nodes):
        raise PartitionerError("--private needs parameter sizes. Add a parameter_bytes column.")
    kept = nodes_reached(graph, name)
    for labels in labels_like(graph, name):
        kept.update(private_nodes(graph, labels))
    if names_labels(name) and is_training(graph):
        kept.update(last_layers(graph))
    return sorted(kept)


def nodes_reached(graph: Graph, name: str) -> set[int]:
    """The nodes that see the input `name` unmixed, in its own call or by way of state."""
    return _follow(graph, name)[0]


def tensors_holding(graph: Graph, name: str) -> set[int]:
    """The tensors from which the input `name` can be read back."""
    return _follow(graph, name)[1]


def _follow(graph: Graph, name: str) -> tuple[set[int], set[int]]:
    private = set(_private_inputs(graph, name))
    sharing = [state.nodes for state in graph.states]
    sharing += [tie.nodes for tie in graph.ties if tie.shares_state]
    reached: set[int] = set()
    lookups: set[int] = set()
    while True:
        for index, node in enumerate(graph.nodes):
            if index in reached or not private.isdisjoint(node.inputs):
                reached.add(index)
                if _makes_lookup(graph, index, private, lookups):
                    lookups.update(graph.products[index])
                    private.update(graph.products[index])
                elif not _mixes(graph, index):
                    private.update(graph.products[index])
        # State carries what one node wrote to another, which may run earlier in the next call.
        count = len(private) + len(lookups) + len(reached)
        for state, tensors in itertools.product(graph.states, (private, lookups)):
            if not tensors.isdisjoint(state.writes):
                tensors.update(state.reads)
        for nodes in sharing:
            if not reached.isdisjoint(nodes):
                reached.update(nodes)
        if len(private) + len(lookups) + len(reached) == count:
            return reached, private


def _makes_lookup(graph: Graph, index: int, private: set[int], lookups: set[int]) -> bool:
    """Whether each row that the node makes may stand for one private token."""
    node = graph.nodes[index]
    if not graph.products[index]:
        return False
    made = graph.tensors[graph.products[index][0]]
    if rows := [graph.tensors[tensor] for tensor in node.inputs if tensor in lookups]:
        return not _merges_tokens(node, rows[0], made)
    if is_kind(node, _LOOKING_UP):
        return True
    # Under any other name, a lookup gives each index a row of several values.
    shape = made.shape or ()
    return any(
        read.dtype in INDEX_DTYPES and shape[:-1] == read.shape and math.prod(shape[-1:]) > 1
        for read in (graph.tensors[tensor] for tensor in private.intersection(node.inputs))
    )


def _merges_tokens(node: Node, read: Tensor, made: Tensor) -> bool:
    """Whether the node is known to put something more than one token into each row."""
    if is_kind(node, _MERGING_TOKENS):
        return True
    if kind_mixes(node.kind) and not node.has_parameters and len(node.inputs) > 1:
        return True  # Attention, written as products.
    if not read.shape or not made.shape or not made.size_bytes:
        return bool(_CONVOLUTION.fullmatch(node.kind))
    if _CONVOLUTION.fullmatch(node.kind):
        # The graph has no kernel sizes, but a second tap doubles the weights.
        value_bytes = made.size_bytes // math.prod(made.shape)
        tap_bytes = _channels(node, read.shape) * _channels(node, made.shape) * value_bytes
        return (node.parameter_bytes or 0) >= 2 * tap_bytes
    # One longer row for each sample: its tokens side by side, or an id beside other features.
    is_widened = len(made.shape) == 2 and made.shape[-1] > read.shape[-1]
    return is_widened and (is_kind(node, _RESHAPING) or is_kind(node, _CONCATENATING))


def _channels(convolution: Node, shape: tuple[int, ...]) -> int:
    """The length of the axis before those that it slides along, which the 2 of `Conv2d` counts."""
    axes = int(convolution.kind[-2])
    return math.prod(shape[-axes - 1 : -axes])


def _private_inputs(graph: Graph, name: str) -> list[int]:
    if names_labels(name) and not any(tensor.is_label for tensor in graph.inputs):
        # A table, or a loss that takes no labels, may have none; its last nodes stand in.
        targets = targets_among_inputs(graph)
        return [tensor for target in targets for tensor in inputs_named(graph, target)]
    return inputs_covered(graph, name)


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


def last_layers(graph: Graph) -> set[int]:
    """The loss, and the nodes back to the last that mixes gradients: theirs show the labels.

    A layer with one score sends back `(p - y) * w`, whose sign is the label. Further linear layers
    only change `w`, so the search then goes on to a layer before an activation function.
    """
    exposed = {graph.index.get(LOSS), *(graph.tensors[t].producer for t in graph.outputs)}
    # The nodes whose gradient is one number times a fixed vector.
    signed: set[int | None] = set()
    for index, node in reversed(list(enumerate(graph.nodes))):
        if index not in exposed:
            continue
        mixes = node.name != LOSS and _mixes(graph, index)
        stays_signed = index in signed and not kind_activates(node.kind)
        read = (graph.tensors[tensor] for tensor in node.inputs)
        producers = {tensor.producer for tensor in read if tensor.needs_gradient}
        if stays_signed or (mixes and _makes_binary_scores(graph, index)):
            signed.update(producers)
            exposed.update(producers)
        elif not mixes:
            exposed.update(producers)
    return {index for index in exposed if index is not None}


def _makes_binary_scores(graph: Graph, index: int) -> bool:
    """Whether a layer makes just one or two values for each sample, token or pixel."""
    node = graph.nodes[index]
    if not node.inputs or not graph.products[index]:
        return False
    read = graph.tensors[node.inputs[0]].shape
    made = graph.tensors[graph.products[index][0]].shape
    if read is None or made is None:
        return False
    if _CONVOLUTION.fullmatch(node.kind):
        return _channels(node, made) <= _BINARY_SCORES
    if sorted(made) == sorted(read):
        return math.prod(made[-1:]) <= _BINARY_SCORES
    new_axes = Counter(made) - Counter(read)
    return math.prod(new_axes.elements()) <= _BINARY_SCORES
