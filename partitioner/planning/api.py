"""The planning questions, as users ask them. `**options` are those of `parse_options`."""

from collections.abc import Sequence
from typing import Any

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link, Radio, RateTrace, as_link
from partitioner.core.options import parse_options
from partitioner.core.plan import Plan, Plans, RunnerUp, Sweep, TracePlan
from partitioner.core.profile import Profile
from partitioner.core.units import parse_rate
from partitioner.planning import alternatives, switch_points
from partitioner.planning.problem import Problem
from partitioner.planning.rate_traces import RateTraceProblem


def pose(
    device: Profile, server: Profile, *, edge: Profile | None = None, **options: Any
) -> Problem:
    """The problem that these profiles and options make."""
    return Problem.of(device, server, edge, parse_options(**options))


def pose_trace(
    device: Profile,
    server: Profile,
    uplink: RateTrace,
    downlink: RateTrace | None = None,
    *,
    rtt: str | float = 0.0,
    downlink_ratio: float = 1.0,
    radio: Radio | None = None,
    **options: Any,
) -> RateTraceProblem:
    """The problem that these profiles and options make along a trace."""
    link = _shape_of_link(downlink_ratio, rtt, radio)
    return RateTraceProblem(pose(device, server, **options), link, uplink, downlink)


def plan(
    device: Profile,
    server: Profile,
    link: Link | str,
    *,
    at: str | Sequence[str] | None = None,
    **options: Any,
) -> Plan:
    """The best cut or, with `at`, the price of the cut after that node."""
    problem = pose(device, server, **options)
    return problem.best(as_link(link)) if at is None else problem.at(at, as_link(link))


def plan_all(device: Profile, server: Profile, link: Link | str, **options: Any) -> Plans:
    """The price of every cut point, from all on the server to all on the device."""
    return pose(device, server, **options).cut_points(as_link(link))


def sweep(
    device: Profile,
    server: Profile,
    start: str | float = "100kbps",
    stop: str | float = "1Gbps",
    *,
    rtt: str | float = 0.0,
    downlink_ratio: float = 1.0,
    radio: Radio | None = None,
    **options: Any,
) -> Sweep:
    """The best cut at every uplink from `start` to `stop`, with the exact switch points."""
    link = _shape_of_link(downlink_ratio, rtt, radio)
    return switch_points.sweep(
        pose(device, server, **options), link, parse_rate(start), parse_rate(stop)
    )


def holding_range(
    device: Profile, server: Profile, link: Link | str, **options: Any
) -> tuple[float, float]:
    """The uplinks, in bit/s, between which the best cut at `link` stays the best."""
    problem = pose(device, server, **options)
    return switch_points.holding_range(problem, problem.best(as_link(link)))


def runners_up(
    device: Profile, server: Profile, link: Link | str, count: int = 3, **options: Any
) -> list[RunnerUp]:
    """The next-best cuts, and whether each ties with the best within the measurement noise."""
    problem = pose(device, server, **options)
    return alternatives.runners_up(problem, problem.best(as_link(link)), count)


def pareto_front(
    device: Profile, server: Profile, link: Link | str, *, resolution: float = 0.0, **options: Any
) -> Plans:
    """The cuts that no other beats in both latency and energy, fastest first."""
    return alternatives.pareto_front(pose(device, server, **options), as_link(link), resolution)


def plan_trace(
    device: Profile,
    server: Profile,
    uplink: RateTrace,
    downlink: RateTrace | None = None,
    *,
    rtt: str | float = 0.0,
    downlink_ratio: float = 1.0,
    radio: Radio | None = None,
    **options: Any,
) -> TracePlan:
    """The best fixed cut along a trace, and what planning again along it would gain."""
    problem = pose_trace(
        device,
        server,
        uplink,
        downlink,
        rtt=rtt,
        downlink_ratio=downlink_ratio,
        radio=radio,
        **options,
    )
    return problem.best()


def _shape_of_link(downlink_ratio: float, rtt: str | float, radio: Radio | None) -> Link:
    if not 0 < downlink_ratio < float("inf"):
        raise PartitionerError(f"The downlink ratio is {downlink_ratio}. Give a positive number.")
    return Link(1.0, downlink_ratio, rtt, radio=radio)
