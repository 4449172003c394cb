"""Which cuts of a graph are valid, what crosses them, and which one a name means.

The planner, the profiler, the halves and the runtime all ask here, so they cannot disagree.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partitioner.core.errors import PartitionerError, some_of
from partitioner.core.graph import LOSS, Graph

Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]


class Pairs(NamedTuple):
    """Pairs of nodes, as two arrays of equal length."""

    first: Indices
    second: Indices


class Reads(NamedTuple):
    """Every read of a tensor, with the node that made the tensor and the node that reads it."""

    tensor: Indices
    producer: Indices
    reader: Indices


class Cuts:
    """A graph's rules as arrays, which are quick enough for a solver to ask again and again.

    The index `user`, one past the last node, stands for the model's caller. The user is on the
    device, makes the inputs and reads the `results`.
    """

    def __init__(self, graph: Graph, results: Collection[int] = ()) -> None:
        self.graph = graph
        self.user = len(graph.nodes)
        producers = [self.user if t.producer is None else t.producer for t in graph.tensors]
        self.producer = np.array(producers, dtype=np.intp)
        readers = list(graph.consumers)
        for result in results:
            readers[result] = [*readers[result], self.user]
        tensor = np.repeat(np.arange(len(readers)), list(map(len, readers)))
        reader = np.array([node for nodes in readers for node in nodes], dtype=np.intp)
        self.reads = Reads(tensor, self.producer[tensor], reader)

    @cached_property
    def order(self) -> Pairs:
        """The first of each pair is in no later stage than the second."""
        predecessors = enumerate(self.graph.predecessors)
        return _pairs((own, node) for node, earlier in predecessors for own in earlier)

    @cached_property
    def same_machine(self) -> Pairs:
        """Nodes that are tied."""
        return _pairs((tie.nodes[0], node) for tie in self.graph.ties for node in tie.nodes[1:])

    @cached_property
    def same_stage(self) -> Pairs:
        """Those of them that cannot be at the two ends of a U either."""
        ties = (tie for tie in self.graph.ties if tie.same_stage)
        return _pairs((tie.nodes[0], node) for tie in ties for node in tie.nodes[1:])

    def fault(self, stage_of: NDArray[Any], machine_of: NDArray[Any]) -> str | None:
        """Why this is no valid cut, such as `runs b in a stage before a`. None if it is one."""
        graph = self.graph
        earlier, later = self.order
        if (is_wrong := stage_of[earlier] > stage_of[later]).any():
            first, second = (graph.nodes[nodes[is_wrong.argmax()]].name for nodes in self.order)
            return f"runs {second} in a stage before {first}"
        for pairs, place_of in ((self.same_machine, machine_of), (self.same_stage, stage_of)):
            if (is_parted := place_of[pairs.first] != place_of[pairs.second]).any():
                parted = {nodes[is_parted.argmax()] for nodes in pairs}
                tie = next(tie for tie in graph.ties if parted.issubset(tie.nodes))
                return f"parts nodes that stay together: {graph.explain(tie)}"
        return None

    def crossing(self, is_sender: Flags) -> Flags:
        """Whether each tensor is made by a sender and read by another node, or by the user.

        `is_sender` has an entry for each node, and one for the user.
        """
        tensor, producer, reader = self.reads
        crosses = np.zeros(len(self.producer), dtype=bool)
        crosses[tensor[is_sender[producer] & ~is_sender[reader]]] = True
        return crosses

    def leaving(self, nodes: Iterable[int]) -> list[int]:
        """The tensors that these nodes make for others, or for the user."""
        return list(np.flatnonzero(self.crossing(self._flags(nodes))).tolist())

    def entering(self, nodes: Iterable[int]) -> list[int]:
        """The tensors that these nodes need from others, or from the user."""
        return list(np.flatnonzero(self.crossing(~self._flags(nodes))).tolist())

    def leaving_each_cut_point(self) -> Iterator[list[int]]:
        """What each cut point's head, with the user, sends to its tail.

        That is `crossing` at each one, but all of them together take only linear time.
        """
        graph = self.graph
        unread = [len(readers) for readers in graph.consumers]
        leaving = {i for i, t in enumerate(graph.tensors) if t.producer is None and unread[i]}
        for point in graph.cut_points:
            for node in point.added:
                leaving.update(t for t in graph.products[node] if unread[t])
                for tensor in set(graph.nodes[node].inputs):
                    unread[tensor] -= 1
                    if not unread[tensor]:
                        leaving.remove(tensor)
            yield sorted(leaving)

    def _flags(self, nodes: Iterable[int]) -> Flags:
        flags = np.zeros(self.user + 1, dtype=bool)
        flags[list(nodes)] = True
        return flags


def _pairs(pairs: Iterable[tuple[int, int]]) -> Pairs:
    return Pairs(*np.array(list(pairs), dtype=np.intp).reshape(-1, 2).T)


def heads_at(graph: Graph, names: Sequence[str]) -> tuple[list[set[int]], list[str]]:
    """The head that each name means, and a sentence for each one that ties made larger."""
    heads: list[set[int]] = []
    sentences = []
    for name in names:
        # A graph for inference, or for halves, has no loss. Its end stands for that.
        count = len(graph.nodes) if name == LOSS else graph.count_up_to(name)
        head = graph.closure(range(count))
        if heads and not heads[-1] <= head:
            raise PartitionerError(f"The cuts {' and '.join(names)} are not in the order they run.")
        heads.append(head)
        if extra := [graph.nodes[node].name for node in sorted(head) if node >= count]:
            tie = next(tie for tie in graph.ties if min(tie.nodes) < count <= max(tie.nodes))
            grown = some_of(extra, 4)
            sentences.append(f"The cut after {name} grew to take in {grown}: {graph.explain(tie)}.")
    return heads, sentences
