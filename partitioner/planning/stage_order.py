"""Which nodes can run no earlier than which others."""

import numpy as np

from partitioner.core.cuts import Cuts, Flags, Pairs


class StageOrder:
    """`pairs` has the graph's order, and both orders of each pair that shares a stage."""

    def __init__(self, cuts: Cuts) -> None:
        self.pairs = Pairs(*np.hstack([cuts.order, cuts.same_stage, cuts.same_stage[::-1]]))
        self._following: list[list[int]] = [[] for _ in cuts.graph.nodes]
        for earlier, later in np.transpose(self.pairs).tolist():
            self._following[earlier].append(later)

    def no_earlier_than(self, start: Flags) -> Flags:
        """The nodes that can run no earlier than some node of `start`."""
        reached = start.copy()
        earlier, later = self.pairs
        pending = later[start[earlier] & ~start[later]].tolist()
        while pending:
            if not reached[node := pending.pop()]:
                reached[node] = True
                pending += self._following[node]
        return reached
