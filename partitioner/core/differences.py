"""Telling whether two graphs are of one model."""

from typing import NamedTuple

from partitioner.core.graph import LOSS, Graph


class Difference(NamedTuple):
    """What differs, and its value on each side."""

    what: str
    one: str
    other: str


def difference(one: Graph, other: Graph) -> Difference | None:
    """The first thing that differs, if any does.

    A head equals a graph that starts with it. One loss can be written in several ways, so its
    kind is left out.
    """
    both_complete = one.complete and other.complete
    inputs = [_inputs(graph, with_labels=both_complete) for graph in (one, other)]
    if inputs[0] != inputs[1]:
        return Difference(_what_of_inputs(one, other), *inputs)
    for index in range(min(len(one.nodes), len(other.nodes))):
        if _signature(one, index) != _signature(other, index):
            where = f"graph, at node {index + 1}"
            return Difference(where, _describe(one, index), _describe(other, index))
    shorter = min(one, other, key=lambda graph: len(graph.nodes))
    if len(one.nodes) != len(other.nodes) and shorter.complete:
        return Difference("graph", _extent(one), _extent(other))
    outputs = [", ".join(graph.tensors[t].name for t in graph.outputs) for graph in (one, other)]
    if both_complete and outputs[0] != outputs[1]:
        return Difference("graph outputs", *outputs)
    # A graph from before state was traced has none, and says of no node whether it mixes.
    if both_complete and all(graph.nodes[0].mixes is not None for graph in (one, other)):
        written = [_written_back(graph) for graph in (one, other)]
        if written[0] != written[1]:
            return Difference("the state written back", *written)
    return None


def _extent(graph: Graph) -> str:
    return f"{len(graph.nodes)} nodes ending in {graph.nodes[-1].name}"


def _written_back(graph: Graph) -> str:
    return ", ".join(graph.tensors[tensor].name for tensor in graph.written_back) or "none"


def _inputs(graph: Graph, *, with_labels: bool) -> str:
    listed = (tensor for tensor in graph.inputs if with_labels or not tensor.is_label)
    return ", ".join(f"{tensor.name} {tensor.describe()}" for tensor in listed)


def _what_of_inputs(one: Graph, other: Graph) -> str:
    for a, b in zip(one.inputs, other.inputs, strict=False):
        if a.name != b.name:
            break
        if a.shape and b.shape and a.shape != b.shape:
            return "batch size" if a.shape[1:] == b.shape[1:] else "input shape"
        if a.dtype and b.dtype and a.dtype != b.dtype:
            return "dtype"
    return "graph inputs"


def _signature(graph: Graph, index: int) -> object:
    node = graph.nodes[index]
    made = [graph.tensors[tensor] for tensor in graph.products[index]]
    return (
        node.name,
        node.name == LOSS or node.kind,
        sorted(graph.tensors[tensor].name for tensor in node.inputs),
        [(t.size_bytes, t.shape, t.dtype, t.needs_gradient) for t in made],
    )


def _describe(graph: Graph, index: int) -> str:
    node = graph.nodes[index]
    made = [graph.tensors[tensor] for tensor in graph.products[index]]
    inputs = ", ".join(graph.tensors[tensor].name for tensor in node.inputs)
    outputs = ", ".join(t.describe() + (" with gradient" if t.needs_gradient else "") for t in made)
    return f"{node.name} = {node.kind or 'layer'}({inputs}) -> {outputs}"
