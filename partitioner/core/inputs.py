"""A graph's inputs, by the names that users give them."""

from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.graph import LOSS, Graph

EVERY_INPUT = "input"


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


def inputs_covered(graph: Graph, name: str) -> list[int]:
    """What `--private NAME` covers. There, `input` means every input even if one is so named."""
    return given_inputs(graph) if name == EVERY_INPUT else inputs_named(graph, name)


def given_inputs(graph: Graph) -> list[int]:
    """The tensors that the caller gives the model: neither labels, nor what the model keeps."""
    others = set(label_inputs(graph))
    for state in graph.states:
        if state.kind == "attribute":
            others.update(state.reads)
    return [i for i, t in enumerate(graph.tensors) if t.producer is None and i not in others]


def label_inputs(graph: Graph) -> list[int]:
    """The labels of a training step. In inference, an input named `labels` is like any other."""
    if not is_training(graph):
        return []
    return [index for index, tensor in enumerate(graph.tensors) if tensor.is_label]


def is_training(graph: Graph) -> bool:
    """Whether this is the graph of a training step."""
    return LOSS in graph.index or any(tensor.needs_gradient for tensor in graph.tensors)
