"""Choosing the cuts that could win, which are the ones worth measuring. No torch here.

A later cut gives the device more to do, so it can win only by sending less. The input is apart from
that race, since it may be private.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from partitioner.core.cuts import Cuts
from partitioner.core.graph import Graph
from partitioner.core.inputs import given_inputs
from partitioner.core.kinds import kind_activates
from partitioner.core.privacy import nodes_reached
from partitioner.wire import FLOAT_BYTES

# Less than this crosses in about a millisecond over 4G, so compressing it gains nothing.
_FEWEST_BYTES = 2000
# Sizes within this factor count as equal: a class token adds a little to each of a ViT's tensors.
_SAME_SIZE = 1.05
# The others are shares of the model's time. Cuts this close count as one.
_SAME_TIME = 0.01
# Of many cuts of one size, those this far apart are measured.
_FAR_APART = 0.25
# A cut is passed over if one that sends under a third follows this soon.
_SOON = 0.15


class _Point(NamedTuple):
    name: str
    size_bytes: int
    elapsed: float
    follows_activation: bool


def input_cut(graph: Graph) -> str:
    """A name for the cut before every node."""
    names = ("input", *(tensor.name for tensor in graph.inputs))
    return next((name for name in names if not graph.count_up_to(name)), "input")


def promising_cuts(graph: Graph, times_s: Sequence[float]) -> list[str]:
    """The input's cut, and then some of those that send no more than any before them."""
    points: list[_Point] = []
    least_bytes = float("inf")
    for point in _points(graph, times_s):
        if not _FEWEST_BYTES <= point.size_bytes <= _SAME_SIZE * least_bytes:
            continue
        least_bytes = min(least_bytes, point.size_bytes)
        last = points[-1] if points else None
        if not (last and _is_like(last, point) and point.elapsed - last.elapsed < _SAME_TIME):
            points.append(point)
        elif point.follows_activation:
            points[-1] = point  # Its zeros compress well.
    points = [point for point in points if not any(_outdoes(other, point) for other in points)]
    chosen: list[_Point] = []
    for point, following in itertools.zip_longest(points, points[1:]):
        is_first = not chosen or not _is_like(chosen[-1], point)
        is_last = following is None or not _is_like(point, following)
        if is_first or is_last or point.elapsed - chosen[-1].elapsed >= _FAR_APART:
            chosen.append(point)
    return [input_cut(graph), *(point.name for point in chosen)]


def _is_like(earlier: _Point, later: _Point) -> bool:
    return _SAME_SIZE * later.size_bytes >= earlier.size_bytes


def _outdoes(later: _Point, point: _Point) -> bool:
    return 3 * later.size_bytes < point.size_bytes and later.elapsed - point.elapsed < _SOON


def _points(graph: Graph, times_s: Sequence[float]) -> list[_Point]:
    """The cut points that keep the input private or, for tokens, follow the first weights."""
    first_weights = next((n for n, node in enumerate(graph.nodes) if node.has_parameters), 0)
    needed = nodes_reached(graph, "input") if given_inputs(graph) else set()
    total_s = sum(times_s) or 1.0
    if not needed or sum(times_s[: max(needed)]) > total_s / 2:
        needed = {first_weights}
    points = []
    elapsed_s = 0.0
    for point, leaving in zip(graph.cut_points, Cuts(graph).leaving_each_cut_point(), strict=True):
        elapsed_s += sum(times_s[node] for node in point.added)
        needed.difference_update(point.added)
        tensors = [graph.tensors[tensor] for tensor in leaving]
        size_bytes = sum(t.size_bytes for t in tensors if t.dtype in FLOAT_BYTES and not t.is_label)
        if not needed:
            activates = kind_activates(graph.nodes[graph.index[point.name]].kind)
            points.append(_Point(point.name, size_bytes, elapsed_s / total_s, activates))
    return points
