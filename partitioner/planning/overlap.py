"""The cost model of a step that runs as micro-batches, on the schedule of `core.schedule`.

    leg        0         1    2                   3      4
    inference  forward   up   forward             down   receive
    training   forward   up   forward, backward   down   backward

    leg        0         1    2         3      4            5    6          7      8
    U shape    forward   up   forward   down   last stage   up   backward   down   backward

A machine packs and unpacks a message within the leg that sends or receives it, and it updates
within its last leg of the last micro-batch. The quantities of a sequential step keep their meaning,
as sums over all micro-batches. `legs` are further quantities, which say when that work is done.
"""

from collections.abc import Mapping

import numpy as np

from partitioner.core.link import Link
from partitioner.core.options import MachineName, Options
from partitioner.core.profile import Profile, Timing
from partitioner.core.schedule import finish_s
from partitioner.planning.cost import DOWN, UP, CostModel, Floats, Placement
from partitioner.planning.critical_paths import EVERY, LAST, LATER, critical_paths

# Where a profile has not timed adding to the gradients, it is taken as this share of the update.
# It is one pass over the weights, and SGD with momentum makes three.
ACCUMULATION_SHARE = 1 / 3
_SERVER_LEG = 2
_LAST_STAGE_LEG = 4


class OverlapModel(CostModel):
    """`profiles` are of the whole batch, and `parts` of one micro-batch.

    `legs[kind, leg]` are seconds on a machine and bytes on a link, by the kinds of
    `critical_paths`.
    """

    def __init__(
        self,
        profiles: Mapping[MachineName, Profile],
        options: Options,
        parts: Mapping[MachineName, Profile],
    ) -> None:
        self._parts = parts
        super().__init__(profiles, options, parts)
        for machine, part in parts.items():
            own_notes = (note for note in part.notes if note not in profiles[machine].notes)
            self.notes += (f"The {machine}'s profile says: {note}" for note in own_notes)
            if self.training and any(t and t.accumulate_s is None for t in part.timings):
                self.notes.append(
                    f"The {machine}'s profile has no times for adding to gradients, so they are "
                    "estimated as a third of the update's."
                )

    def with_options(self, options: Options) -> "OverlapModel":
        return OverlapModel(self.profiles, options, self._parts)

    def _lay_out_quantities(self) -> None:
        super()._lay_out_quantities()
        self.legs = self._add_quantities(3, 4 * self.topology.calls + 1)

    def _price_nodes(self) -> None:
        last_leg = self.legs.shape[1] - 1
        self.node_cost = np.array(
            [
                self._stage_cost(0, forward_leg=0, backward_leg=last_leg),
                self._stage_cost(1, forward_leg=_SERVER_LEG, backward_leg=last_leg - 2),
            ]
        )
        if self.topology.is_u_shaped:
            self.last_stage_cost = self._stage_cost(0, _LAST_STAGE_LEG, _LAST_STAGE_LEG)

    def _stage_cost(self, position: int, forward_leg: int, backward_leg: int) -> Floats:
        """What each node adds to the quantities if it is in that stage."""
        phases_s = [
            _phases_s(timing, is_in_head=position == 0) for timing in self.timings[position]
        ]
        forward_s, backward_s, accumulate_s, update_s = np.transpose(phases_s)
        count = self.micro_batches
        cost = np.zeros((self.node_count, self.quantity_count))
        cost[:, self.legs[EVERY, forward_leg]] += forward_s
        cost[:, self.legs[EVERY, backward_leg]] += backward_s
        cost[:, self.legs[LATER, backward_leg]] = accumulate_s
        cost[:, self.legs[LAST, -3 if position else -1]] = update_s
        cost[:, self.compute[position]] = (
            count * (forward_s + backward_s) + (count - 1) * accumulate_s + update_s
        )
        return cost

    def in_each_micro_batch(self, message: Floats, way: int, *, is_gradient: bool) -> Floats:
        # The first call carries what goes up and what comes down. Gradients pass in reverse order.
        leg = 1 if way == UP else 3
        if is_gradient:
            leg = self.legs.shape[1] - 1 - leg
            way = 1 - way
        sender, receiver = self.packing if way == UP else self.packing[::-1]
        total = self.micro_batches * message
        parts = [sender, self.sent[0, way], receiver]
        total[..., self.legs[EVERY, leg - 1 : leg + 2]] = message[..., parts]
        return total

    def _price_hops(self) -> None:
        """Each micro-batch makes its own calls, but a step waits for only one's round trips."""
        super()._price_hops()
        (cost,) = self.hop_cost
        call_s = cost[self.packing] / self.topology.calls
        cost[self.packing] *= self.micro_batches
        for link_leg in range(1, self.legs.shape[1], 2):
            ends_s = call_s if link_leg % 4 == 1 else call_s[::-1]
            cost[self.legs[EVERY, [link_leg - 1, link_leg + 1]]] += ends_s / 2

    def _add_nodes(self, total: Floats, placement: Placement) -> None:
        stage_of = self.stages(placement)
        for stage, cost in enumerate([*self.node_cost, self.last_stage_cost]):
            if cost is not None:
                total += cost[stage_of == stage].sum(axis=0)

    def latency(self, link: Link) -> Floats:
        paths = critical_paths(self.micro_batches, self.topology.calls)
        rows = np.zeros((len(paths.delays), self.quantity_count))
        rows[:, self.legs] = paths.counts * self._leg_seconds(link)
        rows[:, self.trips[0]] = paths.delays * link.rtt_s / (2 * self.topology.calls)
        return rows

    def total_s(self, quantities: Floats, link: Link) -> float:
        every_s, later_s, last_s = quantities[self.legs] * self._leg_seconds(link)
        durations_s = np.tile(every_s, (self.micro_batches, 1))
        durations_s[1:] += later_s
        durations_s[-1] += last_s
        return finish_s(durations_s.tolist(), link.rtt_s if quantities[self.trips[0]] else 0.0)

    def _leg_seconds(self, link: Link) -> Floats:
        """What one unit of each leg takes."""
        weights = np.ones(self.legs.shape[1])
        weights[1::4], weights[3::4] = self.seconds(link)[self.sent[0, [UP, DOWN]]]
        return weights


def _phases_s(timing: Timing | None, *, is_in_head: bool) -> list[float]:
    """Forward, backward, adding to gradients and update. A half's correction is shared out."""
    if timing is None:
        return [0.0] * 4
    in_half_s = timing.in_head_s if is_in_head else timing.in_tail_s
    if not timing.total_s:
        return [in_half_s, 0.0, timing.accumulate_s or 0.0, 0.0]
    factor = in_half_s / timing.total_s
    accumulate_s = timing.accumulate_s
    if accumulate_s is None:
        accumulate_s = ACCUMULATION_SHARE * timing.update_s
    return [
        factor * timing.forward_s,
        factor * timing.backward_s,
        accumulate_s,
        factor * timing.update_s,
    ]
