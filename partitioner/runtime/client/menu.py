"""The plans that a client which follows its link may move between."""

import math

import numpy as np
from msgspec.structs import replace

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link, Radio
from partitioner.core.options import AUTO
from partitioner.core.plan import Plan
from partitioner.planning import Planner, sweep_of
from partitioner.runtime.protocol import MOST_CUTS

# A cut gives way to one that is predicted to be better by `MARGIN`, or by `STEADY_MARGIN` for so
# many calls in a row. Each move of that second kind makes the next wait longer, until there is one
# of the first. So two cuts that are about equal do not take turns as the estimate wavers.
MARGIN = 0.1
STEADY_MARGIN = 0.03
STEADY_CALLS = 4
_LONGER = 4
_UPLINKS_BPS = (1e3, 1e11)
# With a free downlink and no round trip, no cut is hidden behind running all on the device.
_FREE_DOWNLINK = 1e6


class Menu:
    """`plans` are those that are best at some uplink, and all on the device if that is allowed.

    They are all prepared when the client connects, so a move costs nothing. None breaks a
    constraint, apart from a deadline, which depends on the link. The largest tail comes first.
    `on_device` is the number of the plan that needs no server.
    """

    def __init__(self, planner: Planner, radio: Radio | None = None) -> None:
        options = planner.options
        if options.micro_batches != 1 or options.batch_size == AUTO:
            raise PartitionerError(
                "A client that follows its link sends each call whole. Give the Planner no "
                "micro_batches and a fixed batch size, and use map() to overlap frames."
            )
        problem = planner.problem
        if problem.device.mode != "inference":
            raise PartitionerError(
                "Only an inference client can follow its link, since a trained layer cannot change "
                "sides. Connect with at=planner.plan(link)."
            )
        if options.compute_w is not None and radio is None:
            raise PartitionerError("Energy needs the radio's powers. Pass radio= to connect.")
        self._problem = problem
        self._radio = radio
        self._calls_behind = 0
        self._calls_needed = STEADY_CALLS
        unit = Link(1.0, _FREE_DOWNLINK, radio=radio)
        questions = [problem.varied(deadline_s=None)]
        if options.deadline_s is not None:
            questions.append(problem.varied(deadline_s=None, objective="latency", clients=1))
        found = [r.plan for own in questions for r in sweep_of(own, unit, *_UPLINKS_BPS).regions]
        remote = {(p.stages, p.compression): p for p in found if _tail_size(p)}.values()
        self.plans = sorted(remote, key=lambda plan: (-_tail_size(plan), plan.up_bytes))
        self.plans = self.plans[:: math.ceil(len(self.plans) / (MOST_CUTS - 1)) or 1]
        self.on_device = None
        local = problem.unsplit_plans(unit.at(_UPLINKS_BPS[1])).get("device")
        if local and not local.violations:
            self.on_device = len(self.plans)
            self.plans.append(replace(local, options=options))
        if not self.plans:
            planner.plan(unit.at(_UPLINKS_BPS[1]))  # This raises, with the constraint to blame.
        self._quantities = np.array(
            [problem.quantities(problem.candidate_of(p)) for p in self.plans]
        )

    def best(self, link: Link) -> int:
        """The best plan's number. If none keeps the deadline, this raises as the planner does."""
        ranks = self._ranks(link)
        number = ranks.index(min(ranks))
        if ranks[number][0]:
            self._problem.best(self._with_radio(link))
        return number

    def next_after(self, present: int, link: Link) -> int:
        """The next call's plan: `present`, unless another is allowed and clearly better."""
        ranks = self._ranks(link)
        breaks_a_limit, value = best = min(ranks)
        present_breaks, present_value = ranks[present]
        is_behind = value < (1 - STEADY_MARGIN) * present_value
        self._calls_behind = self._calls_behind + 1 if is_behind else 0
        is_clear = present_breaks or value < (1 - MARGIN) * present_value
        if breaks_a_limit or not (is_clear or self._calls_behind >= self._calls_needed):
            return present
        self._calls_behind = 0
        self._calls_needed = STEADY_CALLS if is_clear else _LONGER * self._calls_needed
        return ranks.index(best)

    def wait_s(self, number: int, link: Link) -> float:
        """How long that plan's reply should take, from when its request is sent."""
        cost = self._problem.cost
        times_s = cost.seconds(link) * self._quantities[number]
        return float(times_s.sum() - times_s[cost.compute[0]] - times_s[cost.packing[0]])

    def _ranks(self, link: Link) -> list[tuple[bool, float]]:
        """Whether each plan breaks a limit, and its objective. This runs before every call."""
        link = self._with_radio(link)
        values = (self._quantities @ self._problem.cost.objective(link).T).max(axis=1)
        breaks = np.zeros(len(values), dtype=bool)
        for weights, most, _ in self._problem.rules.limits(link):
            breaks |= self._quantities @ weights > most
        return list(zip(breaks.tolist(), values.tolist(), strict=True))

    def _with_radio(self, link: Link) -> Link:
        return Link(link.uplink_bps, link.downlink_bps, link.rtt_s, radio=self._radio)


def _tail_size(plan: Plan) -> int:
    return sum(len(stage.nodes) for stage in plan.stages if stage.machine != "device")
