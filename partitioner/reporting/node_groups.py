"""Gathering nodes into few enough groups to label."""

import itertools
import math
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
        depth -= 1
    size = math.ceil(len(finer) / most)
    if size <= 1:
        return finer
    groups = []
    for start in range(0, len(finer), size):
        members = [node for group in finer[start : start + size] for node in group.nodes]
        last = graph.nodes[members[-1]].name
        groups.append(Group(f"to {last}" if len(members) > 1 else last, members))
    return groups
