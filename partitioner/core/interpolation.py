"""A model's graph and memory at a batch size between two that were measured.

Each length of each tensor either stays as it is, or follows the batch along a straight line:

    batch 8      batch 32      so at 16
    8x197x768    32x197x768    16x197x768     activations
    1x197x768    1x197x768     1x197x768      a table of positions
    96x197x64    384x197x64    192x197x64     twelve heads, folded into the batch
    8x8          32x32         16x16          every sample against every other
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from msgspec.structs import replace

from partitioner.core.errors import PartitionerError
from partitioner.core.graph import Graph, Tensor
from partitioner.core.memory import Block, Memory

# A batch can be priced if it is at most this many times larger or smaller than a measured one.
REACH = Fraction(5, 4)


class Blend(NamedTuple):
    """The batch `size`, and the two measured ones that are nearest to it. `low` is below `high`."""

    size: int
    low: int
    high: int

    def of(self, at_low: float, at_high: float) -> float:
        """A time or a size, on the line through both.

        Beyond them a line would magnify noise, so there the value changes no faster than the batch
        does, and never against it.
        """
        size, low, high = self
        on_line = at_low + (at_high - at_low) * (size - low) / (high - low)
        if size > high:
            return min(max(on_line, at_high), at_high * size / high)
        if size < low:
            return max(min(on_line, at_low), at_low * size / low)
        return on_line


def structural_difference(one: Graph, other: Graph) -> str | None:
    """How two batch sizes' graphs differ in more than their tensors' lengths, if they do."""
    for own, theirs in zip(one.nodes, other.nodes, strict=False):
        if (own.name, own.kind, own.inputs) != (theirs.name, theirs.kind, theirs.inputs):
            return f"they part at the node {own.name}"
    if len(one.nodes) != len(other.nodes):
        return f"one has {len(one.nodes)} nodes, and the other {len(other.nodes)}"

    def tensors(graph: Graph) -> list[object]:
        return [(t.name, t.producer, t.dtype, t.needs_gradient) for t in graph.tensors]

    def ends(graph: Graph) -> list[object]:
        return [graph.outputs, graph.complete, [(s.name, s.reads, s.writes) for s in graph.states]]

    if tensors(one) != tensors(other):
        return "their nodes make different tensors"
    return None if ends(one) == ends(other) else "they return or keep different things"


def with_ordering_of(graph: Graph, other: Graph) -> Graph:
    """What aliases what can vary with the machine and the batch, and a cut must suit both."""
    nodes = list(graph.nodes)
    for index, node in enumerate(other.nodes):
        if node.after != nodes[index].after:
            nodes[index] = replace(nodes[index], after=(*{*node.after, *nodes[index].after},))
    ties = tuple(dict.fromkeys(graph.ties + other.ties))
    if ties == graph.ties and tuple(nodes) == graph.nodes:
        return graph
    return replace(graph, nodes=tuple(nodes), ties=ties)


def graph_between(graphs: Mapping[int, Graph], blend: Blend) -> Graph:
    """`graphs` has every measured size, and none has a `structural_difference` from another."""
    low = graphs[blend.low]
    high = graphs[blend.high]
    tensors = (
        _tensor_between({size: graph.tensors[index] for size, graph in graphs.items()}, blend)
        for index in range(len(high.tensors))
    )
    states = (
        replace(own, size_bytes=round(blend.of(other.size_bytes, own.size_bytes)))
        for other, own in zip(low.states, high.states, strict=True)
    )
    return replace(with_ordering_of(high, low), tensors=tuple(tensors), states=tuple(states))


def _tensor_between(measured: Mapping[int, Tensor], blend: Blend) -> Tensor:
    low = measured[blend.low]
    high = measured[blend.high]
    if low == high:
        return high
    if high.shape is not None:
        shapes = {size: _unsqueezed(own, size, high, blend.high) for size, own in measured.items()}
        alike = {size: shape for size, shape in shapes.items() if len(shape) == len(high.shape)}
        lengths = [
            _length_between({size: shape[axis] for size, shape in alike.items()}, blend)
            for axis in range(len(high.shape))
        ]
        if None not in lengths:
            shape = tuple(length or 0 for length in lengths)
            size_bytes = high.size_bytes * math.prod(shape) // (math.prod(high.shape) or 1)
            return replace(high, shape=shape, size_bytes=size_bytes)
    raise PartitionerError(
        f"{high.name} is {low.describe()} at a batch of {blend.low} and {high.describe()} at "
        f"{blend.high}, which does not tell its size at {blend.size}. Profile that batch too."
    )


def _unsqueezed(tensor: Tensor, size: int, larger: Tensor, larger_size: int) -> tuple[int, ...]:
    """The tensor's shape, with the batch's axis put back if `squeeze` took it from a batch of 1."""
    shape = tensor.shape or ()
    whole = tuple(1 if length == larger_size else length for length in larger.shape or ())
    is_squeezed = size == 1 and [n for n in shape if n != 1] == [n for n in whole if n != 1]
    return whole if is_squeezed and len(shape) < len(whole) else shape


def _length_between(lengths: Mapping[int, int], blend: Blend) -> int | None:
    """None if the lengths follow no rule, as when they depend on the data."""
    if blend.low not in lengths:
        return None
    rise = lengths[blend.high] - lengths[blend.low]
    run = blend.high - blend.low

    def run_times_length(size: int) -> int:
        return run * lengths[blend.low] + rise * (size - blend.low)

    # Any two points lie on a line. One that misses the origin needs a third point to confirm it.
    if rise and run_times_length(0):
        is_confirmed = all(run_times_length(size) == run * own for size, own in lengths.items())
        if len(lengths) < 3 or not is_confirmed:
            return None
    length, rest = divmod(run_times_length(blend.size), run)
    return None if rest or length < 0 else length


def memory_between(low: Memory, high: Memory, blend: Blend) -> Memory:
    """The use at each moment lies between theirs, even if kernels allocate differently at each."""
    sizes_bytes: dict[Block, list[int]] = {}
    for side, memory in enumerate((low, high)):
        for block in memory.blocks:
            sizes_bytes.setdefault(replace(block, size_bytes=0), [0, 0])[side] += block.size_bytes
    blocks = (replace(own, size_bytes=round(blend.of(*ends))) for own, ends in sizes_bytes.items())
    working_bytes = (round(own) for own in map(blend.of, low.working_bytes, high.working_bytes))
    return Memory(
        tuple(block for block in blocks if block.size_bytes), tuple(working_bytes), high.released
    )
