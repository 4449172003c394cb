"""Which placements are allowed: valid cuts, pins, private inputs and limits."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from partitioner.core.cuts import Flags
from partitioner.core.errors import PartitionerError
from partitioner.core.graph import names_labels
from partitioner.core.inputs import given_inputs, label_inputs
from partitioner.core.labels import labels_like
from partitioner.core.link import Link
from partitioner.core.privacy import last_layers, private_nodes
from partitioner.core.units import format_bytes, format_seconds
from partitioner.planning.cost import CostModel, Floats, Placement
from partitioner.planning.memory import MemoryModel, estimate, with_lasting_gradients
from partitioner.planning.privacy_notes import privacy_notes

# Rounding in a sum must not make a plan miss a deadline that equals its own latency.
SLACK = 1 + 1e-12


class Constraints:
    """The rules for one cost model. `allowed[position, node]` gathers those about single nodes."""

    def __init__(self, cost: CostModel) -> None:
        self.cost = cost
        self.graph = cost.graph
        self.options = cost.options
        self.names = np.array(list(self.graph.index), dtype=object)
        self.rules = {"runs a node where it was not measured": cost.measured}
        for name, machine in self.options.pins:
            if machine not in cost.machines:
                raise PartitionerError(f"Cannot pin {name!r} to the edge: there is no --edge.")
            self._confine(
                f"breaks the pin of {name} to the {machine}",
                self.graph.select(name),
                cost.machines.index(machine),
            )
        self.given_inputs = given_inputs(self.graph)
        self.label_inputs = label_inputs(self.graph)
        self._label_nodes: list[int] = []
        for name in self.options.private:
            self._keep_private(name)
        self.allowed: Flags = np.logical_and.reduce(list(self.rules.values()))
        if self.options.memory_limit_bytes is not None and self.memory is None:
            raise PartitionerError("A memory limit needs parameter sizes, and the table has none.")

    def _keep_private(self, name: str) -> None:
        graph = self.graph
        training = self.cost.training
        if names_labels(name) and not training and not any(t.is_label for t in graph.inputs):
            raise PartitionerError("Only training has labels, and these profiles are inference.")
        kept = private_nodes(graph, name)
        self._confine(f"lets the private {name} leave the device", kept, 0)
        if names_labels(name) and training:
            # An input that serves as labels may also be read by the first layers.
            self._label_nodes += kept if self.label_inputs else last_layers(graph)
        for labels in labels_like(graph, name):
            self._label_nodes += private_nodes(graph, labels)

    def _confine(self, rule: str, nodes: list[int], position: int) -> None:
        self.rules[rule] = np.ones_like(self.cost.measured)
        self.rules[rule][:, nodes] = False
        self.rules[rule][position, nodes] = True

    @cached_property
    def memory(self) -> MemoryModel | None:
        """The device's memory: as measured there or else elsewhere, or estimated from sizes."""
        cost = self.cost
        graph = self.graph
        measured = [p.memory for p in cost.profiles.values() if p.memory and p.graph.complete]
        if not measured and any(node.parameter_bytes is None for node in graph.nodes):
            return None
        record = measured[0] if measured else estimate(graph, training=cost.training)
        if cost.micro_batches > 1:
            record = with_lasting_gradients(record)
        return MemoryModel(
            graph,
            record,
            training=cost.training,
            results=cost.results,
            is_u_shaped=cost.topology.is_u_shaped,
        )

    def device_use(self, placement: Placement) -> Floats:
        """The device's memory at each moment."""
        assert self.memory
        return self.memory.use(placement == 0, self.cost.crossings(placement)[0])

    @cached_property
    def last_stage(self) -> Flags:
        """The least that private labels put at the end of a U."""
        reads_labels = np.isin(np.arange(len(self.names)), self._label_nodes)
        return self.cost.stage_order.no_earlier_than(reads_labels)

    def close_u(self, placement: Placement, names: Sequence[str] = ()) -> Placement:
        """Add the smallest last stage that private labels need, and whatever ties then bring."""
        placement = placement.copy()
        for position, name in reversed(list(enumerate(names))):
            placement[: self.graph.count_up_to(name)] = position
        placement[self.last_stage] = 0
        earlier, later = self.cost.cuts.order
        one, other = self.cost.cuts.same_machine
        while not self.is_cut(placement):
            np.minimum.at(placement, one, placement[other])
            np.minimum.at(placement, other, placement[one])
            stage = self.cost.stages(placement)
            early = stage[earlier] > stage[later]
            placement[later[early]] = 0
        return placement

    def is_cut(self, placement: Placement) -> bool:
        """Whether no node runs before its predecessors, or apart from a node tied to it."""
        return self.cost.cuts.fault(self.cost.stages(placement), placement) is None

    @cached_property
    def privacy_notes(self) -> list[str]:
        """What the reader of a plan must know about its private inputs."""
        return privacy_notes(self.graph, self.options.private)

    def broken(self, placement: Placement) -> list[str]:
        """The rules about nodes and memory that `placement` breaks, each as a phrase."""
        nodes = np.arange(len(placement))
        broken = [rule for rule, fits in self.rules.items() if not fits[placement, nodes].all()]
        limit = self.options.memory_limit_bytes
        if limit is not None and (peak := self.device_use(placement).max()) > limit:
            broken.append(f"needs {format_bytes(peak)} of device memory")
        return broken

    def exceeded(self, quantities: Floats, link: Link) -> list[str]:
        """The limits that `quantities` go over, each as a phrase."""
        over = (phrase for row, most, phrase in self.limits(link) if row @ quantities > most)
        return list(dict.fromkeys(over))

    def rank(self, quantities: Floats, link: Link) -> tuple[bool, float]:
        """What orders the ways to send one cut: those within the limits first, by the objective."""
        value = max((self.cost.objective(link) @ quantities).tolist())
        return bool(self.exceeded(quantities, link)), value

    def limits(self, link: Link) -> list[tuple[Floats, float, str]]:
        """Weights, the most that they may add up to, and a phrase for going over."""
        limits = []
        if (deadline_s := self.options.deadline_s) is not None:
            phrase = f"misses the deadline of {format_seconds(deadline_s)}"
            limits += [(row, deadline_s * SLACK, phrase) for row in self.cost.latency(link)]
        if self.options.single_tensor:
            for row in np.eye(self.cost.quantity_count)[self.cost.tensor_count.ravel()]:
                limits.append((row, 1.5, "sends more than one tensor"))
        return limits
