"""From a list of measured layers, whatever file it came from, to a profile."""

from typing import NamedTuple

from partitioner.core.errors import PartitionerError, suggest
from partitioner.core.graph import Graph, Node, Tensor
from partitioner.core.profile import Mode, Profile, Timing

# Five times the largest graph that is benchmarked, and 80 times NASNet.
MAX_LAYERS = 100_000
MAX_FILE_BYTES = 50_000_000
_MAX_SIZE_BYTES = 1e15


class Layer(NamedTuple):
    """One row. `inputs` is None for a model input, and `where` is its place in the file."""

    name: str
    where: str
    inputs: list[str] | None
    output_bytes: float
    timing: Timing
    parameter_bytes: float | None
    kind: str = ""
    is_returned: bool = False


def build_profile(layers: list[Layer], model: str, mode: Mode, notes: list[str]) -> Profile:
    """The outputs are the layers marked as returned or, if none is, those that nothing reads.

    In training, all tensors but inputs need a gradient.
    """
    training = mode == "training"
    ordered = _in_order(layers)
    tensor_of = {layer.name: index for index, layer in enumerate(ordered)}
    nodes: list[Node] = []
    tensors = []
    timings = []
    for layer in ordered:
        if max(layer.output_bytes, layer.parameter_bytes or 0) > _MAX_SIZE_BYTES:
            raise PartitionerError(f"{layer.where}: a size of over 1,000 TB. Check its unit.")
        if layer.inputs is None:
            tensors.append(Tensor(layer.name, round(layer.output_bytes)))
            continue
        tensors.append(Tensor(layer.name, round(layer.output_bytes), len(nodes), training))
        weights = None if layer.parameter_bytes is None else round(layer.parameter_bytes)
        inputs = tuple(dict.fromkeys(tensor_of[name] for name in layer.inputs))
        nodes.append(Node(layer.name, layer.kind, layer.name, inputs, (), weights, bool(weights)))
        timings.append(layer.timing if training else Timing(layer.timing.forward_s))
    if not nodes:
        raise PartitionerError("There are no layers after the input.")
    read = {tensor for node in nodes for tensor in node.inputs}
    unread = tuple(i for i, t in enumerate(tensors) if i not in read and t.producer is not None)
    outputs = tuple(i for i, layer in enumerate(ordered) if layer.is_returned) or unread
    return Profile(
        model=model,
        mode=mode,
        source="imported",
        notes=tuple(notes),
        graph=Graph(tuple(nodes), tuple(tensors), outputs),
        timings=tuple(timings),
    )


def _in_order(layers: list[Layer]) -> list[Layer]:
    """The given order, changed only as far as it must be to put each layer after its inputs."""
    position: dict[str, int] = {}
    for index, layer in enumerate(layers):
        if (first := position.setdefault(layer.name, index)) != index:
            raise PartitionerError(
                f"{layer.where} repeats the name {layer.name!r} of {layers[first].where}."
            )
    edges = []
    for index, layer in enumerate(layers):
        for name in layer.inputs or ():
            if name not in position:
                raise PartitionerError(
                    f"{layer.where} has the unknown input {name!r}.{suggest(name, position)}"
                )
            edges.append((position[name], index))
    if all(earlier < later for earlier, later in edges):
        return layers
    import networkx as nx  # It takes longer to import than most tables take to read.

    graph = nx.DiGraph(edges)
    graph.add_nodes_from(range(len(layers)))
    try:
        return [layers[index] for index in nx.lexicographical_topological_sort(graph)]
    except nx.NetworkXUnfeasible:
        layer = layers[min(index for index, _ in nx.find_cycle(graph))]
        raise PartitionerError(
            f"{layer.where} is on a cycle: {layer.name!r} depends on itself."
        ) from None
