"""The planning questions, about profiles and options that are prepared once."""

from collections.abc import Sequence
from typing import Any

from partitioner.core.calibration import Calibration
from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link, Radio, RateTrace, as_link
from partitioner.core.options import parse_options
from partitioner.core.plan import Plan, Plans, RateTracePlan, RunnerUp, Sweep
from partitioner.core.profile import Profile
from partitioner.core.units import parse_rate
from partitioner.planning import alternatives, switch_points
from partitioner.planning.auto import Auto
from partitioner.planning.batches import Batches
from partitioner.planning.problem import Problem
from partitioner.planning.rate_traces import RateTraceProblem


class Planner:
    """Plans for one model at any number of links. docs/planning.md has each of the `**options`.

    The first question does the work that no link changes, so later ones are much quicker.
    """

    def __init__(
        self,
        device: Profile,
        server: Profile,
        *,
        edge: Profile | None = None,
        calibration: Calibration | None = None,
        **options: Any,
    ) -> None:
        parsed = parse_options(options)
        if parsed.max_change is not None and calibration is None:
            raise PartitionerError("--max-change needs a --calibration, which measures the change.")
        batches = Batches(device, server, edge)
        self.options = parsed
        self._open = (Auto if parsed.has_auto else Problem)(batches, parsed, calibration)

    @property
    def problem(self) -> Problem:
        """What every question is put to. There is one only for a fixed batch size and count."""
        if isinstance(self._open, Auto):
            raise PartitionerError(
                "auto works for the best plan, --at and --all. For anything else, plan first, and "
                "give --batch-size and --micro-batches the numbers that the plan chose."
            )
        return self._open

    def problem_at(self, link: Link | str) -> Problem:
        """The problem with the batch size and count that are best at `link`."""
        if isinstance(self._open, Auto):
            return self._open.best_problem(as_link(link))
        return self._open

    def plan(self, link: Link | str, at: str | Sequence[str] | None = None) -> Plan:
        """The best cut or, with `at`, the price of the cut after that node."""
        link = as_link(link)
        if isinstance(self._open, Auto):
            return self._open.plan(link, at)
        return self.problem.best(link) if at is None else self.problem.at(at, link)

    def plan_all(self, link: Link | str) -> Plans:
        """The price of every cut point, from all on the server to all on the device."""
        return self._open.cut_points(as_link(link))

    def sweep(
        self,
        start: str | float = "100kbps",
        stop: str | float = "1Gbps",
        *,
        rtt: str | float = 0.0,
        downlink_ratio: float = 1.0,
        radio: Radio | None = None,
    ) -> Sweep:
        """The best cut at every uplink from `start` to `stop`, with the exact switch points."""
        link = _unit_link(downlink_ratio, rtt, radio)
        return switch_points.sweep_of(self.problem, link, parse_rate(start), parse_rate(stop))

    def holding_range(self, link: Link | str) -> tuple[float, float]:
        """The uplinks, in bit/s, between which the best cut at `link` stays the best."""
        return switch_points.holding_range(self.problem, self.plan(link))

    def runners_up(self, link: Link | str, count: int = 3) -> list[RunnerUp]:
        """The next-best cuts, and whether each ties with the best within the measurement noise."""
        return alternatives.runners_up(self.problem, self.plan(link), count)

    def pareto_front(self, link: Link | str, *, resolution: float = 0.0) -> Plans:
        """The cuts that no other beats in both latency and energy, fastest first."""
        return alternatives.front_of(self.problem, as_link(link), resolution)

    def change_front(self, link: Link | str) -> Plans:
        """The plans that no other beats in both latency and change, fastest first."""
        return alternatives.change_front_at(self.problem, as_link(link))

    def plan_trace(
        self,
        uplink: RateTrace,
        downlink: RateTrace | None = None,
        *,
        rtt: str | float = 0.0,
        downlink_ratio: float = 1.0,
        radio: Radio | None = None,
    ) -> RateTracePlan:
        """The best fixed cut along a rate trace, and what planning again along it would gain."""
        link = _unit_link(downlink_ratio, rtt, radio)
        return RateTraceProblem(self.problem, link, uplink, downlink).best()


def _unit_link(downlink_ratio: float, rtt: str | float, radio: Radio | None) -> Link:
    """A link with an uplink of 1 bit/s, for a question that brings its own rates."""
    if not 0 < downlink_ratio < float("inf"):
        raise PartitionerError(f"The downlink ratio is {downlink_ratio}. Give a positive number.")
    return Link(1.0, downlink_ratio, rtt, radio=radio)
