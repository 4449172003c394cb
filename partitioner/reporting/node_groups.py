"""Gathering nodes into few enough groups to label."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from partitioner.core.graph import Graph


class Group(NamedTuple):
    """Nodes that run one after another."""

    label: str
    nodes: list[int]


def group_nodes(graph: Graph, nodes: Sequence[int], most: int) -> list[Group]:
    """At most `most` groups: single nodes, or else modules, or else runs of those."""
    finer = [Group(graph.nodes[node].name, [node]) for node in nodes]
    paths = {
        node: (graph.nodes[node].module or graph.nodes[node].name).split(".") for node in nodes
    }
    depth = max(map(len, paths.values()), default=0)
    while len(finer) > most and depth:
        runs = itertools.groupby(nodes, key=lambda node: ".".join(paths[node][:depth]))
        coarser = [Group(label, list(run)) for label, run in runs]
        if len(coarser) < most / 3:
            break
        finer = coarser
        depth = depth - 1
    size = -(-len(finer) // most)
    if size <= 1:
        return finer
    chunks = (finer[start : start + size] for start in range(0, len(finer), size))
    runs_of_nodes = ([node for group in chunk for node in group.nodes] for chunk in chunks)
    return [Group("to " * (len(run) > 1) + graph.nodes[run[-1]].name, run) for run in runs_of_nodes]
