"""Checking that profiles are of one model, and laying their timings along one graph."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from partitioner.core.comparing import Difference, difference
from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Graph
from partitioner.core.options import MachineName
from partitioner.core.profile import Profile, Timing

# Tables round their sizes, often to a KiB with a few decimals.
_SIZE_TOLERANCE = 0.01


def match(profiles: Mapping[MachineName, Profile]) -> tuple[Graph, list[list[Timing | None]]]:
    """The graph that the profiles share, and each one's timing for every node of it."""
    for machine, profile in profiles.items():
        if not isinstance(profile, Profile):
            raise PartitionerError(
                f"The {machine} is a {type(profile).__name__}, not a profile. Use pt.load(path)."
            )
    whole = [machine for machine in reversed(list(profiles)) if profiles[machine].graph.complete]
    if not whole:
        raise PartitionerError("Every profile is only a head. Profile the server without --until.")
    leader = max(whole, key=lambda machine: _detail(profiles[machine]))
    reference = profiles[leader]
    graph, timings = reference.graph, []
    for machine, profile in profiles.items():
        if found := _difference(profile, reference):
            raise PartitionerError(
                f"The profiles differ in {found.what}: the {machine}'s has {found.one}, and the "
                f"{leader}'s has {found.other}. Profile the same model in the same way on both."
            )
        if profile.source == reference.source and profile.graph is not reference.graph:
            graph = _with_ordering_of(graph, profile.graph)
        by_name = dict(zip(profile.graph.index, profile.timings, strict=True))
        timings.append([by_name.get(node.name) for node in graph.nodes])
    return graph, timings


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
        if not math.isclose(own, other, rel_tol=_SIZE_TOLERANCE, abs_tol=8):
            what = f"the output of {node.name} (is the batch the same?)"
            return Difference(what, f"{own} B", f"{other} B")
    return None


def _with_ordering_of(graph: Graph, other: Graph) -> Graph:
    """What aliases what can vary with the machine, and a cut must be valid on both."""
    nodes = list(graph.nodes)
    for index, node in enumerate(other.nodes):
        if node.after != nodes[index].after:
            nodes[index] = replace(nodes[index], after=(*{*node.after, *nodes[index].after},))
    ties = tuple(dict.fromkeys(graph.ties + other.ties))
    if ties == graph.ties and tuple(nodes) == graph.nodes:
        return graph
    return replace(graph, nodes=tuple(nodes), ties=ties)
