"""The cuts that a client may run. One that does not follow its link has just one."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from partitioner.core.errors import PartitionerError
from partitioner.core.plan import Plan
from partitioner.core.profile import Mode
from partitioner.execution import CutChoice
from partitioner.runtime.client.menu import Menu
from partitioner.runtime.coding import Coder
from partitioner.runtime.division import Division, divide
from partitioner.runtime.protocol import Coding
from partitioner.runtime.traced import TracedWorkload


class Split(NamedTuple):
    """A cut with its codecs. `first` has the example's division in each mode."""

    at: CutChoice
    coder: Coder
    first: dict[Mode, Division]

    @property
    def label(self) -> str:
        """Such as `after layer2, step:0.5`."""
        if isinstance(self.at, Plan):
            return self.at.label
        return f"after {self.at if isinstance(self.at, str) else ' and '.join(self.at)}"

    def uses_the_server(self, mode: Mode) -> bool:
        """Whether the example leaves the server any node."""
        return bool(self.first[mode].remote.nodes)


def _coarse_samples(coding: Coding) -> Coding:
    """Both sides decode the same sample, so it compares them however coarse it is."""
    return replace(coding, sample_codec="step:1")


def splits_of(
    traced: TracedWorkload, at: CutChoice | Menu, mode: Mode, coder: Coder | Callable[[Plan], Coder]
) -> list[Split]:
    """The one split at a cut, or one for each plan of a menu."""
    if not isinstance(at, Menu):
        assert isinstance(coder, Coder)
        return [Split(at, coder, divide(traced, at, mode))]
    assert callable(coder)
    splits = []
    for cut, plan in enumerate(at.plans):
        # A cut for a fast link must not slow down connecting on a slow one.
        own = coder(plan) if plan.compression else Coder(_coarse_samples(coder(plan).coding))
        splits.append(Split(plan, own, divide(traced, plan, mode, cut)))
    graph = traced.in_mode(mode).program.graph
    remote = {node for split in splits for node in split.first[mode].remote.nodes}
    for state in graph.states:
        if there := remote.intersection(state.nodes):
            name = graph.nodes[max(there)].name
            raise PartitionerError(
                f"{name} keeps the state {state.name}, which cannot change sides when the cut "
                f"moves. Give the Planner pin={{{name!r}: 'device'}}, or connect with one plan."
            )
    return splits
