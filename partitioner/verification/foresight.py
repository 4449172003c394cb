"""What frames are predicted to take along a rate trace, for one who knows all of it."""

from collections.abc import Sequence

import numpy as np

from partitioner.core.link import Link
from partitioner.core.plan import Plan
from partitioner.planning import ChangingLink, Problem, sweep_of

# The quickest plan is worked out beforehand for starts this far apart, so that choosing is free.
_GRID_S = 0.005
_MOST_STARTS = 100_000
_MOST_CUT_POINTS = 300
_UPLINKS_BPS = (1e3, 1e11)


def latencies_s(plan: Plan, link: ChangingLink, starts_s: np.ndarray) -> np.ndarray:
    """What a frame takes from each start. It sends once the device's nodes have run."""
    sent_s = link.up.ends_s(starts_s + plan.device_s, 8.0 * plan.up_bytes)
    waiting_s = plan.packing_s + plan.round_trip_s + plan.server_s
    ends_s = link.down.ends_s(sent_s + waiting_s, 8.0 * plan.down_bytes)
    return np.asarray(ends_s - starts_s)


def allowed_plans(problem: Problem, link: Link) -> list[Plan]:
    """The cut points with each of their codecs, and any other cut that is best at some rate."""
    points = problem.cut_points(link, 1 + problem.cost.node_count // _MOST_CUT_POINTS)
    placements = (problem.candidate_of(plan).placement for plan in points)
    candidates = [own for placement in placements for own in problem.candidates_at(placement)]
    for rtt_s in {0.0, link.rtt_s}:
        shape = Link(1.0, link.downlink_bps / link.uplink_bps, rtt_s, radio=link.radio)
        regions = sweep_of(problem, shape, *_UPLINKS_BPS).regions
        candidates += (problem.candidate_of(region.plan) for region in regions)
    distinct = {candidate.key: candidate for candidate in candidates}.values()
    plans = (problem.price(candidate, link) for candidate in distinct)
    return [plan for plan in plans if not plan.violations]


class Foresight:
    """Gives each frame the one of `candidates` that ends soonest.

    `plans` are those that ever do, or the `most` that do so most often.
    A frame that ends sooner never makes a later one end later, so no other rule runs more frames.
    """

    def __init__(self, candidates: Sequence[Plan], link: ChangingLink, most: int) -> None:
        self._link = link
        count = min(int(link.duration_s / _GRID_S) + 1, _MOST_STARTS)
        self._starts_s = np.linspace(0.0, link.duration_s, count, endpoint=False)
        wins = np.bincount(self._quickest(candidates))
        often_first = np.argsort(-wins, kind="stable")[:most]
        self.plans = [candidates[number] for number in often_first if wins[number]]
        self._choices = self._quickest(self.plans)

    def choose(self, start_s: float) -> int:
        """The number, among `plans`, for a frame that starts then."""
        share = start_s / self._link.duration_s
        return int(self._choices[round(share * len(self._choices)) % len(self._choices)])

    def mean_s(self, duration_s: float) -> float:
        """The mean latency of frames that follow one another, until `duration_s` has passed."""
        now_s = 0.0
        frames = 0
        while now_s < duration_s:
            plan = self.plans[self.choose(now_s)]
            now_s += max(latencies_s(plan, self._link, np.array([now_s])).item(), 1e-6)
            frames += 1
        return now_s / frames

    def _quickest(self, plans: Sequence[Plan]) -> np.ndarray:
        least_s = np.full(len(self._starts_s), np.inf)
        numbers = np.zeros(len(self._starts_s), dtype=int)
        for number, plan in enumerate(plans):
            own_s = latencies_s(plan, self._link, self._starts_s)
            # Rounding alone does not make a plan quicker.
            is_quicker = own_s < least_s - 1e-9
            least_s[is_quicker] = own_s[is_quicker]
            numbers[is_quicker] = number
        return numbers
