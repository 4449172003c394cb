"""The peak tensor memory of a part of a model."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from partitioner.core.cuts import Flags, Indices
from partitioner.core.graph import Graph
from partitioner.core.memory import Block, BlockKind, Memory, moments
from partitioner.planning.cost import DOWN, UP, Floats

# The nodes that a head has gained, and the tensors that then cross.
HeadGrowth = tuple[Sequence[int], Sequence[int]]
# The two parts of a tensor that crosses.
_VALUE = 0
_GRADIENT = 1


class MemoryModel:
    """A machine's use at each moment of a step is the sum of

    - the blocks of its nodes that are there at that moment,
    - the working memory of the node that runs, if that is one of its own,
    - what crosses to or from it, which it holds to the end of the step, and
    - on the device, the inputs.

    `results` come back to the device. Only in the U shape does a gradient answer what comes back.
    """

    def __init__(
        self,
        graph: Graph,
        memory: Memory,
        *,
        training: bool,
        results: Collection[int] = (),
        is_u_shaped: bool = False,
    ) -> None:
        self.graph = graph
        node_count = len(graph.nodes)
        self.moment_count = len(memory.working_bytes)
        self.holders = [block.nodes for block in memory.blocks]
        self.block_bytes = np.array([block.size_bytes for block in memory.blocks], np.intp)
        self._first = np.array([block.first for block in memory.blocks], np.intp)
        self._last = np.array([block.last for block in memory.blocks], np.intp)
        self._holder_block = np.repeat(np.arange(len(self.holders)), list(map(len, self.holders)))
        self._holder_node = np.array([n for nodes in self.holders for n in nodes], dtype=np.intp)
        self.working_bytes = np.array(memory.working_bytes, dtype=float)
        order = np.arange(node_count)
        self.running = np.concatenate([order, order[::-1], order])[: self.moment_count]

        sizes = np.array([tensor.size_bytes for tensor in graph.tensors], dtype=np.int64)
        self._input_sizes = np.where(
            [tensor.producer is None for tensor in graph.tensors], sizes, 0
        )
        self.input_bytes = int(self._input_sizes.sum())
        # How much of what crosses is held, and from which moment on, as [direction, part, tensor].
        backward = [moments(tensor.producer or 0, node_count)[1] for tensor in graph.tensors]
        has_gradient = np.array([training and t.needs_gradient for t in graph.tensors])
        kept_bytes = [sizes - self._input_sizes, np.where(has_gradient, sizes, 0)]
        kept_from = np.minimum(np.array([memory.released, backward]) + 1, self.moment_count)
        self._kept_bytes = np.array([kept_bytes, kept_bytes])
        self._kept_from = np.array([kept_from, kept_from])
        # A result that comes down is in no block of the device's. It is there once all has run.
        self._kept_from[DOWN, _VALUE, list(results)] = np.minimum(
            kept_from[_VALUE, list(results)], node_count - 1
        )
        if not is_u_shaped:
            self._kept_bytes[DOWN, _GRADIENT] = 0

    def use(self, nodes: Flags, crossing: Flags | None = None) -> Floats:
        """The bytes in use at each moment on a device that runs `nodes`.

        `crossing[direction, tensor]` says what passes its link.
        """
        held = np.zeros(len(self.holders), dtype=bool)
        held[self._holder_block[nodes[self._holder_node]]] = True
        changes = np.zeros(self.moment_count + 1, dtype=np.int64)
        self._hold(changes, np.flatnonzero(held), 1)
        if crossing is not None:
            for way in (UP, DOWN):
                self._keep(changes, way, np.flatnonzero(crossing[way]))
        working = np.where(nodes[self.running], self.working_bytes, 0.0)
        use: Floats = np.cumsum(changes[:-1], dtype=float) + working + self.input_bytes
        return use

    def peaks_bytes(self, cuts: Iterable[HeadGrowth], *, of_tail: bool = False) -> Iterator[int]:
        """The peak of each head in turn, or of its tail, for heads that only grow."""
        node_count = len(self.graph.nodes)
        sign = -1 if of_tail else 1
        blocks_of: list[list[int]] = [[] for _ in range(node_count)]
        for block, nodes in enumerate(self.holders):
            for node in nodes:
                blocks_of[node].append(block)
        # A head gains a block with its first holder, and a tail loses it with its last.
        waiting = [len(nodes) if of_tail else 1 for nodes in self.holders]
        changes = np.zeros(self.moment_count + 1, dtype=np.int64)
        working = np.zeros(self.moment_count)
        if of_tail:
            self._hold(changes, np.arange(len(self.holders)), 1)
            working += self.working_bytes
        head: set[int] = set()
        for added, crossed in cuts:
            head.update(added)
            moved = []
            for node in added:
                own = [moment for moment in moments(node, node_count) if moment < len(working)]
                working[own] += sign * self.working_bytes[own]
                for block in blocks_of[node]:
                    waiting[block] -= 1
                    if waiting[block] == 0:
                        moved.append(block)
            self._hold(changes, np.array(moved, np.intp), sign)
            sent = np.array(crossed, np.intp)
            with_sent = changes.copy()
            self._keep(with_sent, UP, sent)
            input_bytes = self._input_sizes[sent].sum() if of_tail else self.input_bytes
            use = np.cumsum(with_sent[:-1]) + working + input_bytes
            # A tail also hands on any output that the head made.
            outputs = (self.graph.tensors[t] for t in self.graph.outputs if t not in crossed)
            made = (t for t in outputs if of_tail and (t.producer is None or t.producer in head))
            yield int(use.max()) + sum(tensor.size_bytes for tensor in made)

    def _hold(self, changes: Indices, blocks: Indices, sign: int) -> None:
        np.add.at(changes, self._first[blocks], sign * self.block_bytes[blocks])
        np.add.at(changes, self._last[blocks] + 1, -sign * self.block_bytes[blocks])

    def _keep(self, changes: Indices, way: int, crossed: Indices) -> None:
        np.add.at(changes, self._kept_from[way][:, crossed], self._kept_bytes[way][:, crossed])

    def terms(self, moment: int) -> tuple[Floats, Floats]:
        """What each block adds at `moment`, and each tensor if it crosses, by direction."""
        there = (self._first <= moment) & (moment <= self._last)
        kept_bytes = np.where(self._kept_from <= moment, self._kept_bytes, 0.0).sum(axis=1)
        return np.where(there, self.block_bytes, 0.0), kept_bytes


def with_lasting_gradients(memory: Memory) -> Memory:
    """A bound for a step in micro-batches, from the whole batch's record.

    All forward passes come first, so the activations are at most the whole batch's. But the first
    micro-batch's gradients are there while the others' activations still are.
    """
    blocks = (replace(own, first=0) if own.kind == "gradient" else own for own in memory.blocks)
    return replace(memory, blocks=tuple(blocks))


def estimate(graph: Graph, *, training: bool) -> Memory:
    """Memory from sizes alone.

    In training every output is saved for the backward pass, and every parameter has a gradient.
    Optimizer state is unknown, and left out.
    """
    count = len(graph.nodes)
    end = count * (3 if training else 1) - 1
    blocks = []
    working = [0] * (end + 1)
    released = [end] * len(graph.tensors)
    kind: BlockKind = "saved" if training else "live"
    outlasting = set(graph.written_back)

    def allocate(block: Block) -> None:
        working[block.first - 1] += block.size_bytes
        if block.first <= block.last:
            blocks.append(block)

    for index, node in enumerate(graph.nodes):
        backward = moments(index, count)[1]
        blocks.append(Block("parameter", node.parameter_bytes or 0, 0, end, (index,)))
        if training:
            allocate(Block("gradient", node.parameter_bytes or 0, backward + 1, end, (index,)))
        for tensor in graph.products[index]:
            size_bytes = graph.tensors[tensor].size_bytes
            readers = graph.consumers[tensor]
            holders = (index, *readers)
            if tensor not in outlasting:
                released[tensor] = backward if training else max(readers, default=end)
            allocate(Block(kind, size_bytes, index + 1, released[tensor], holders))
            if training and readers:
                made = moments(readers[-1], count)[1]
                allocate(Block("live", size_bytes, made + 1, backward, holders))
    return Memory(tuple(blocks), tuple(working), tuple(released))
