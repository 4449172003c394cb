"""Laying an imported table along a traced graph, which may have other nodes and input sizes."""

import math
from collections.abc import Collection, Sequence

from partitioner.core.errors import PartitionerError, some_of
from partitioner.core.graph import Graph
from partitioner.core.inputs import given_inputs
from partitioner.core.options import MachineName
from partitioner.core.profile import Profile, Timing
from partitioner.core.units import format_bytes, format_seconds

# Tables round their sizes, often to a KiB with a few decimals.
_SIZE_TOLERANCE = 0.01
# The most that estimated times may add to a table's own. ResNet's additions stay below it.
_MOST_ESTIMATED = 0.15


def same_size(one_bytes: int, other_bytes: int) -> bool:
    """Whether two sizes differ only as a table's rounding makes them."""
    return math.isclose(one_bytes, other_bytes, rel_tol=_SIZE_TOLERANCE, abs_tol=8)


def fill_gaps(
    machine: MachineName, rows: Sequence[Timing | None], traced: Profile
) -> tuple[list[Timing | None], list[str]]:
    """A table's timings for the traced nodes, with estimates for small gaps, and notes.

    Hooks see no `flatten`, `add_` or loss. A machine cannot run a node that has no time, so one
    missing row would rule out every cut beyond it. Such a node gets its traced time, multiplied by
    how much slower the table is on the nodes that both have.
    """
    graph = traced.graph
    missing = {node for node, timing in enumerate(rows) if timing is None}
    pairs = [(own, other) for own, other in zip(rows, traced.timings, strict=True) if own and other]
    own_s = sum(own.total_s for own, _ in pairs)
    traced_s = sum(other.total_s for _, other in pairs)
    estimates = {
        node: timing.total_s * own_s / traced_s
        for node in missing
        if traced_s and (timing := traced.timings[node])
    }

    def is_small(nodes: set[int]) -> bool:
        return sum(estimates.get(node, math.inf) for node in nodes) <= _MOST_ESTIMATED * own_s

    gaps = _gaps(graph, missing, machine)
    if not is_small(gaps):
        raise PartitionerError(
            f"The {machine}'s table has no row for {_names(graph, gaps)}, which is too much to "
            "estimate. Add those rows; `partitioner export` writes them all from the measured "
            "profile."
        )
    # Unless the table stops short of a layer with weights, it is meant as the whole model.
    if is_small(missing) and not any(graph.nodes[node].has_parameters for node in missing - gaps):
        gaps = missing
    notes = []
    if gaps:
        notes.append(
            f"The {machine}'s table has no row for {_names(graph, gaps)}. That time is estimated "
            f"from the measured profile, as {format_seconds(sum(estimates[n] for n in gaps))}."
        )
    if beyond := missing - gaps:
        notes.append(
            f"The {machine}'s table stops short of {_names(graph, beyond)}, so only cuts that "
            "run those elsewhere are considered."
        )
    return [Timing(estimates[n]) if n in gaps else own for n, own in enumerate(rows)], notes


def _gaps(graph: Graph, missing: set[int], machine: MachineName) -> set[int]:
    """The missing nodes that a machine must run in order to run all of its rows.

    The device runs whatever precedes a row, the server whatever follows one, and an edge whatever
    lies between two.
    """
    nodes = range(len(graph.nodes))
    preceding = set(nodes) - missing
    following = set(preceding)
    for node in reversed(nodes):
        if node in preceding:
            preceding |= graph.predecessors[node]
    for node in nodes:
        if following & graph.predecessors[node]:
            following.add(node)
    needed = {"device": preceding, "edge": preceding & following, "server": following}
    return missing & needed[machine]


def _names(graph: Graph, nodes: Collection[int]) -> str:
    return some_of([graph.nodes[node].name for node in sorted(nodes)], 3)


def stated_input_bytes(
    table: Graph, traced: Graph, timings: Sequence[Timing | None]
) -> dict[int, int]:
    """The sizes that a table gives to traced inputs, by tensor, where they are not the traced ones.

    A row under another name stands for the inputs that no row names and that the table's nodes
    read. A size of 0 states nothing.
    """
    inputs = {t.name: index for index, t in enumerate(traced.tensors) if t.producer is None}
    listed = {tensor.name for tensor in table.inputs}
    unlisted = [
        tensor
        for tensor in given_inputs(traced)
        if traced.tensors[tensor].name not in listed
        and any(timings[node] for node in traced.consumers[tensor])
    ]
    others = [row for row in table.inputs if row.name not in inputs and row.size_bytes]
    stated = {}
    for row in table.inputs:
        meant = [inputs[row.name]] if row.name in inputs else unlisted
        sizes = [traced.tensors[tensor].size_bytes for tensor in meant]
        if not meant or not row.size_bytes:
            continue
        if any(same_size(row.size_bytes, size) for size in (*sizes, sum(sizes))):
            continue
        if row.name not in inputs and (len(meant) > 1 or len(others) > 1):
            raise PartitionerError(
                f"The table's input {row.name!r} takes {format_bytes(row.size_bytes)}, unlike any "
                f"of the measured profile's. Name the inputs as it does: {', '.join(inputs)}."
            )
        stated[meant[0]] = row.size_bytes
    return stated
