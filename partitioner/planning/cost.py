"""The cost model. Every solver, table and figure gets its numbers from here.

A *placement* gives each node a position on the line device, (edge,) server. Hop h joins positions
h and h+1. A placement adds up to a vector of *quantities* that do not depend on the link: seconds
of work, bytes and round trips. Every objective and limit is a weighting of those.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partitioner.core.cuts import Cuts, Flags, Indices
from partitioner.core.errors import PartitionerError
from partitioner.core.graph import names_labels
from partitioner.core.inputs import inputs_named
from partitioner.core.interpolation import with_ordering_of
from partitioner.core.labels import labels_like
from partitioner.core.link import Link
from partitioner.core.options import MachineName, Options
from partitioner.core.profile import Packing, Profile
from partitioner.core.units import format_bytes
from partitioner.planning.match import match
from partitioner.planning.stage_order import StageOrder
from partitioner.wire import PLAIN, exact_tensors, precision_named

Floats = NDArray[np.float64]
Placement = NDArray[np.int8]

UP = 0
DOWN = 1


class Topology(NamedTuple):
    """The machine of each stage, in the order that the stages run."""

    stages: tuple[MachineName, ...]

    @property
    def is_u_shaped(self) -> bool:
        """Whether the last stage is on the device again."""
        return self.stages[-1] == "device"

    @property
    def calls(self) -> int:
        """How often a batch goes to the server and back."""
        return 2 if self.is_u_shaped else 1


class CostModel:
    """What each node and each crossing adds to the quantities.

    `compute`, `packing` (by position), `sent`, `tensor_count` (by hop and direction) and `trips`
    (by hop) are indices into the vector of quantities. `results` are the tensors that the device
    needs after a call. `input_bytes` has the inputs that travel in another size, by tensor. `notes`
    say what was estimated, or taken from a table in place of a measured figure.

    With micro-batches, `parts` are the profiles of one of them. `timings`, `part_graph`,
    `wire_bytes` and `gradient_bytes` are then one micro-batch's, and `graph` is the whole batch's.
    """

    def __init__(
        self,
        profiles: Mapping[MachineName, Profile],
        options: Options,
        parts: Mapping[MachineName, Profile] | None = None,
    ) -> None:
        assert isinstance(options.micro_batches, int)
        self.micro_batches = options.micro_batches
        self.profiles = profiles
        self.options = options
        self.machines = list(profiles)
        self.codec = precision_named(options.precision)
        matched = match(profiles)
        part = match(parts) if parts else matched
        self.graph = with_ordering_of(matched.graph, part.graph) if parts else matched.graph
        self.part_graph = part.graph
        self.timings = part.timings
        self.notes = list(matched.notes)
        self.input_bytes = self._sent_input_bytes(matched.input_bytes)
        self.training = profiles["device"].mode == "training"
        self.topology = Topology(tuple(profiles))
        if self.training and any(
            names_labels(n) or labels_like(self.graph, n) for n in options.private
        ):
            self.topology = Topology((*profiles, "device"))
        self.results = set(self.graph.written_back)
        if not self.training:
            self.results.update(self.graph.outputs)
        self.cuts = Cuts(self.graph, self.results)
        self.node_count = len(self.graph.nodes)
        self.hops = len(profiles) - 1

        self.measured = np.array([[t is not None for t in side] for side in self.timings])
        # What a node adds in the last stage of a U, if that is not what it adds in the first.
        self.last_stage_cost: Floats | None = None
        self._lay_out_quantities()
        self._price_nodes()
        self._price_crossings()
        self._price_hops()

    def with_options(self, options: Options) -> "CostModel":
        """The same batch on the same machines, under other options."""
        return CostModel(self.profiles, options)

    def _lay_out_quantities(self) -> None:
        self.quantity_count = 0
        self.compute = self._add_quantities(len(self.machines))
        self.packing = self._add_quantities(len(self.machines))
        self.sent = self._add_quantities(self.hops, 2)
        self.tensor_count = self._add_quantities(self.hops, 2)
        self.trips = self._add_quantities(self.hops)

    def _price_nodes(self) -> None:
        """Fill `node_cost[position, node]`, a vector of quantities."""
        self.node_cost = np.zeros((len(self.machines), self.node_count, self.quantity_count))
        for position, side in enumerate(self.timings):
            self.node_cost[position, :, self.compute[position]] = [
                0.0 if t is None else t.in_tail_s if position else t.in_head_s for t in side
            ]

    def _add_quantities(self, *shape: int) -> Indices:
        """Make room in the vector for an array of quantities, and give the index of each."""
        indices = self.quantity_count + np.arange(math.prod(shape))
        self.quantity_count += len(indices)
        return indices.reshape(shape)

    def _sent_input_bytes(self, from_tables: Mapping[int, int]) -> dict[int, int]:
        """The inputs that travel in another size than the graph's. An option overrides a table."""
        tensors = self.graph.tensors
        sizes = {}
        for name, size_bytes in self.options.input_bytes:
            named = inputs_named(self.graph, name)
            if len(named) != 1:
                names = ", ".join(tensors[tensor].name for tensor in named)
                raise PartitionerError(f"Give a size for each input, as NAME=SIZE: {names}.")
            sizes[named[0]] = size_bytes
        for tensor, size_bytes in from_tables.items():
            if tensor not in sizes:
                sizes[tensor] = size_bytes
                self.notes.append(
                    f"The input {tensors[tensor].name} is sent as the table's "
                    f"{format_bytes(size_bytes)}, not as the measured "
                    f"{format_bytes(tensors[tensor].size_bytes)}."
                )
        return sizes

    def _price_crossings(self) -> None:
        """Fill `crossing_cost[hop, direction, tensor]`, a vector of quantities."""
        tensors = self.part_graph.tensors
        stored = np.array([tensor.size_bytes for tensor in tensors], dtype=float)
        encoded = stored
        if self.codec is not PLAIN:
            encoded = np.array(list(map(self.codec.sent_bytes, tensors)), dtype=float)
            exact = list(exact_tensors(self.graph))
            encoded[exact] = stored[exact]
        # By direction. Outside the U shape only results come down, and no gradient answers them.
        has_gradient = np.zeros((2, len(tensors)), dtype=bool)
        has_gradient[UP] = [self.training and tensor.needs_gradient for tensor in tensors]
        if self.topology.is_u_shaped:
            has_gradient[DOWN] = has_gradient[UP]
        self.gradient_bytes = np.where(has_gradient, encoded, 0.0)
        self.wire_bytes = encoded.copy()
        self.is_converted = encoded < stored
        for tensor, size_bytes in self.input_bytes.items():
            is_divided = tensors[tensor].size_bytes < self.graph.tensors[tensor].size_bytes
            stored[tensor] = (
                math.ceil(size_bytes / self.micro_batches) if is_divided else size_bytes
            )
            self.wire_bytes[tensor] = stored[tensor]
            self.is_converted[tensor] = False

        send_s, receive_s = np.zeros((2, len(self.machines), len(tensors)))
        for position, profile in enumerate(self.profiles.values()):
            if profile.wire:
                plain = profile.wire.packing[PLAIN.name]
                if (coded := profile.wire.packing.get(self.codec.name)) is None:
                    raise PartitionerError(
                        f"The {self.machines[position]}'s profile does not say what packing "
                        f"{self.codec.name} takes. Profile it again with this release."
                    )
                send_s[position], receive_s[position] = np.where(
                    self.is_converted, _packing_s(coded, stored), _packing_s(plain, stored)
                )

        self.crossing_cost = np.zeros((self.hops, 2, len(tensors), self.quantity_count))
        for hop in range(self.hops):
            for way, sender, receiver in ((UP, hop, hop + 1), (DOWN, hop + 1, hop)):
                value, gradient = np.zeros((2, len(tensors), self.quantity_count))
                value[:, self.sent[hop, way]] = self.wire_bytes
                value[:, self.packing[sender]] = send_s[sender]
                value[:, self.packing[receiver]] = receive_s[receiver]
                gradient[:, self.sent[hop, 1 - way]] = self.gradient_bytes[way]
                gradient[:, self.packing[receiver]] = send_s[receiver]
                gradient[:, self.packing[sender]] = receive_s[sender]
                cost = self.crossing_cost[hop, way]
                cost += self.in_each_micro_batch(value, way, is_gradient=False)
                if (answered := has_gradient[way]).any():
                    cost[answered] += self.in_each_micro_batch(
                        gradient[answered], way, is_gradient=True
                    )
                if way == UP or self.topology.is_u_shaped:
                    cost[:, self.tensor_count[hop, way]] = [not t.is_label for t in tensors]

    def in_each_micro_batch(self, message: Floats, way: int, *, is_gradient: bool) -> Floats:
        """What a step adds up to if each of its micro-batches has this `message` of quantities.

        That is the bytes and packing of a tensor that goes in the direction `way`, or of its
        gradient.
        """
        return message

    def plain_packing_s(self, position: int, size_bytes: int) -> tuple[float, float]:
        """What that machine takes to send and to receive so many bytes as they are."""
        if not (wire := self.profiles[self.machines[position]].wire):
            return 0.0, 0.0
        send_s, receive_s = _packing_s(wire.packing[PLAIN.name], np.array(size_bytes, float))
        return float(send_s), float(receive_s)

    def _price_hops(self) -> None:
        """Fill `hop_cost[hop]`, which is paid if any node lies beyond the hop."""
        call_s = np.array([p.wire.call_s if p.wire else 0.0 for p in self.profiles.values()])
        calls = self.topology.calls
        self.hop_cost = np.zeros((self.hops, self.quantity_count))
        for hop in range(self.hops):
            self.hop_cost[hop, self.trips[hop]] = calls
            self.hop_cost[hop, self.packing[hop : hop + 2]] = calls * call_s[hop : hop + 2]

    @cached_property
    def may_come_down(self) -> Flags:
        """For each read, whether its tensor can pass towards the device: in a U, or as a result."""
        is_result: Flags = self.cuts.reads.reader == self.cuts.user
        return is_result | self.topology.is_u_shaped

    def uniform(self, position: int) -> Placement:
        """Every node at `position`."""
        return np.full(self.node_count, position, dtype=np.int8)

    def crossings(self, placement: Placement) -> Flags:
        """Whether each tensor passes each hop, as `[hop, direction, tensor]`."""
        positions = np.append(placement, 0)  # The user is on the device.
        passes = np.empty(self.crossing_cost.shape[:3], dtype=bool)
        for hop in range(self.hops):
            passes[hop, UP] = self.cuts.crossing(positions <= hop)
            passes[hop, DOWN] = self.cuts.crossing(positions > hop)
        return passes

    def quantities(self, placement: Placement) -> Floats:
        """What `placement` adds up to."""
        total: Floats = self.crossing_cost[self.crossings(placement)].sum(axis=0)
        total += self.hop_cost[: placement.max()].sum(axis=0)
        self._add_nodes(total, placement)
        return total

    def _add_nodes(self, total: Floats, placement: Placement) -> None:
        for position, quantity in enumerate(self.compute):
            total[quantity] = self.node_cost[position, :, quantity][placement == position].sum()

    @cached_property
    def stage_order(self) -> StageOrder:
        """Which nodes can run no earlier than which."""
        return StageOrder(self.cuts)

    def stages(self, placement: Placement) -> Placement:
        """Each node's stage: its position, but one past the server for the end of a U."""
        if not self.topology.is_u_shaped:
            return placement
        back = self.stage_order.no_earlier_than(placement > 0) & (placement == 0)
        return np.where(back, self.hops + 1, placement).astype(np.int8)

    def node_prices(self, weights: Floats) -> Floats:
        """The least that each node adds at each position under these weights."""
        prices: Floats = self.node_cost @ weights
        if self.last_stage_cost is not None:
            prices[0] = np.minimum(prices[0], self.last_stage_cost @ weights)
        return prices

    def seconds(self, link: Link) -> Floats:
        """What one unit of each quantity takes."""
        weights = self._fixed_seconds.copy()
        weights[self.sent[0]] = 8 / link.uplink_bps, 8 / link.downlink_bps
        weights[self.trips[0]] = link.rtt_s
        return weights

    def latency(self, link: Link) -> Floats:
        """Rows of weights. A step takes the largest of their products with the quantities."""
        return self.seconds(link)[None]

    def total_s(self, quantities: Floats, link: Link) -> float:
        """What a step takes."""
        return math.fsum((self.seconds(link) * quantities).tolist())

    def pace(self, link: Link) -> Floats:
        """Rows of weights, as in `latency`, for the time from one step to the next in a stream."""
        if self.steps_may_overlap:
            return self.pipeline * self.seconds(link)
        if self.options.clients == 1:
            return self.latency(link)
        return np.vstack([self.latency(link), self.pipeline * self.seconds(link)])

    @property
    def steps_may_overlap(self) -> bool:
        """In inference, a frame of a model with state has to wait for the one before it."""
        return self.training or not self.graph.states

    def joules(self, link: Link) -> Floats:
        """The weights of the device's energy. It idles whenever it neither computes nor talks."""
        options = self.options
        radio = link.radio
        if radio is None or options.idle_w is None:
            raise PartitionerError(
                "Energy needs the device's powers and its radio's. Give --compute-power and "
                "--idle-power, with a preset link or --radio."
            )
        watts = np.full(self.quantity_count, options.idle_w)
        watts[[self.compute[0], self.packing[0]]] = options.compute_w
        watts[self.sent[0, UP]] = (radio.alpha_up * link.uplink_bps / 1e6 + radio.beta) / 1e3
        watts[self.sent[0, DOWN]] = (radio.alpha_down * link.downlink_bps / 1e6 + radio.beta) / 1e3
        watts *= self.seconds(link)
        return watts

    def objective(self, link: Link) -> Floats:
        """Rows of weights. The objective is the largest of their products with the quantities."""
        if self.options.objective == "throughput":
            return self.pace(link)
        return self.joules(link)[None] if self.options.objective == "energy" else self.latency(link)

    @cached_property
    def pipeline(self) -> Floats:
        """For each part of the pipeline, how often a step takes each quantity's time there."""
        unit = np.eye(self.quantity_count)
        machines = unit[self.compute] + unit[self.packing]
        links = unit[self.sent]
        # A client has only its device and the first link to itself.
        machines[1:] *= self.options.clients
        links[1:] *= self.options.clients
        return np.vstack([machines, *links])

    @cached_property
    def _fixed_seconds(self) -> Floats:
        weights = np.zeros(self.quantity_count)
        weights[[*self.compute, *self.packing]] = 1
        if link := self.options.edge_link:
            weights[self.sent[1]] = 8 / link.uplink_bps, 8 / link.downlink_bps
            weights[self.trips[1]] = link.rtt_s
        return weights


def _packing_s(packing: Packing, sizes_bytes: Floats) -> list[Floats]:
    """Sending and receiving: interpolated, and in proportion past the largest size measured."""
    beyond = np.maximum(1, sizes_bytes / packing.sizes_bytes[-1])
    return [
        beyond * np.interp(sizes_bytes, packing.sizes_bytes, times_s)
        for times_s in (packing.send_s, packing.receive_s)
    ]
