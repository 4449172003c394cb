"""What a plan says about its private inputs."""

from collections.abc import Sequence

from partitioner.core.errors import some_of
from partitioner.core.graph import Graph, names_labels
from partitioner.core.inputs import EVERY_INPUT, given_inputs
from partitioner.core.labels import labels_like
from partitioner.core.privacy import nodes_reached, private_nodes, targets_among_inputs


def privacy_notes(graph: Graph, private: Sequence[str]) -> list[str]:
    """Sentences on how far the names `private` reach, and on what was assumed."""
    if not private:
        return []
    notes = []
    for name in private:
        if not names_labels(name):
            notes += _reach(graph, name)
    if any(map(names_labels, private)):
        if targets := targets_among_inputs(graph):
            notes.append(
                "No input is named labels. What reaches the loss unmixed is private in their "
                f"place: {', '.join(targets)}."
            )
        notes += _open_copies_of_labels(graph, private)
    kept = sorted({index for name in private for index in private_nodes(graph, name)})
    nodes = [graph.nodes[index] for index in kept]
    if rows := [n.name for n in nodes if n.has_parameters and not n.kind and n.mixes is None]:
        notes.append(
            f"Privacy ends at {some_of(rows, 3)}: a table's row with parameters is taken to mix "
            "values, which an embedding or a normalization does not."
        )
    return [*notes, "Keeping an input private is placement, not a privacy guarantee."]


def _reach(graph: Graph, name: str) -> list[str]:
    notes = []
    reached = nodes_reached(graph, name)
    if (held := len(graph.closure(reached))) > len(reached):
        notes.append(
            f"The private {name} holds {held} nodes on the device: a path on which nothing mixes "
            f"its values, such as a skip or a mask, leads from it to "
            f"{graph.nodes[max(reached)].name}."
        )
    if labels_like(graph, name):
        notes.append(
            f"The labels are no small summary of the private {name}, and may hold it. So they "
            "are private too, and the last layers stay on the device."
        )
    return notes


def _open_copies_of_labels(graph: Graph, private: Sequence[str]) -> list[str]:
    if EVERY_INPUT in private:
        return []
    notes = []
    for tensor in given_inputs(graph):
        name = graph.tensors[tensor].name
        is_private = any(f"{name}.".startswith(f"{other}.") for other in private)
        if not is_private and labels_like(graph, name):
            notes.append(
                f"The private labels may hold the input {name}. If it gives "
                f"them away, add --private {name}."
            )
    return notes
