"""Checking that profiles are of one model, and laying their timings along one graph."""

from collections.abc import Mapping
from typing import NamedTuple

from partitioner.core.differences import Difference, difference
from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Graph
from partitioner.core.interpolation import with_ordering_of
from partitioner.core.options import MachineName
from partitioner.core.profile import Profile, Timing
from partitioner.planning.tables import fill_gaps, same_size, stated_input_bytes


class Match(NamedTuple):
    """`input_bytes` are the sizes, by tensor, that a table gives in place of the graph's."""

    graph: Graph
    timings: list[list[Timing | None]]
    input_bytes: dict[int, int]
    notes: list[str]


def match(profiles: Mapping[MachineName, Profile]) -> Match:
    """The graph that the profiles share, and each one's timing for every node of it."""
    whole = [machine for machine in reversed(list(profiles)) if profiles[machine].graph.complete]
    if not whole:
        raise PartitionerError("Every profile is only a head. Profile the server without --until.")
    leader = max(whole, key=lambda machine: _detail(profiles[machine]))
    reference = profiles[leader]
    graph = reference.graph
    timings = []
    input_bytes: dict[int, int] = {}
    notes = []
    for machine, profile in profiles.items():
        if found := _difference(profile, reference):
            raise PartitionerError(
                f"The profiles differ in {found.what}: the {machine}'s has {found.one}, and the "
                f"{leader}'s has {found.other}. Profile the same model in the same way on both."
            )
        if profile.source == reference.source and profile.graph is not reference.graph:
            graph = with_ordering_of(graph, profile.graph)
        by_name = dict(zip(profile.graph.index, profile.timings, strict=True))
        own = [by_name.get(node.name) for node in graph.nodes]
        if profile.source == "imported" and reference.source == "measured":
            own, gap_notes = fill_gaps(machine, own, reference)
            notes += gap_notes
            # Inputs start on the device, so the table that is nearest to it decides.
            input_bytes = stated_input_bytes(profile.graph, graph, own) | input_bytes
        timings.append(own)
    return Match(graph, timings, input_bytes, notes)


def _detail(profile: Profile) -> tuple[bool, ...]:
    """How much a profile knows of its graph. The one that knows most gives the plan's."""
    nodes = profile.graph.nodes
    return (
        profile.source == "measured",
        nodes[0].parameter_bytes is not None,
        any(node.mixes is not None for node in nodes),
        any(node.kind for node in nodes),
    )


def _difference(profile: Profile, reference: Profile) -> Difference | None:
    if profile.mode != reference.mode:
        return Difference("mode", profile.mode, reference.mode)
    if profile.graph is reference.graph:
        return None
    compare = difference if profile.source == reference.source else _difference_by_name
    return compare(profile.graph, reference.graph)


def _difference_by_name(table: Graph, traced: Graph) -> Difference | None:
    """A table lacks shapes and may lack nodes, so it is held only to names and sizes."""
    for node, made in zip(table.nodes, table.products, strict=True):
        if node.name not in traced.index:
            return Difference("graph", f"the node {node.name!r}", "no node of that name")
        own = sum(table.tensors[t].size_bytes for t in made)
        other = sum(traced.tensors[t].size_bytes for t in traced.products[traced.index[node.name]])
        if not same_size(own, other):
            what = f"the output of {node.name} (is the batch the same?)"
            return Difference(what, f"{own} B", f"{other} B")
    return None
