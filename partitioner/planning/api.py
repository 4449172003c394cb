"""Each planning question as one call. To ask several, a `Planner` is quicker."""

from collections.abc import Sequence
from typing import Any

from partitioner.core.link import Link, Radio, RateTrace
from partitioner.core.plan import Plan, Plans, RateTracePlan, RunnerUp, Sweep
from partitioner.core.profile import Profile
from partitioner.planning.planner import Planner


def plan(
    device: Profile,
    server: Profile,
    link: Link | str,
    *,
    at: str | Sequence[str] | None = None,
    **options: Any,
) -> Plan:
    """The best cut or, with `at`, the price of the cut after that node."""
    return Planner(device, server, **options).plan(link, at)


def plan_all(device: Profile, server: Profile, link: Link | str, **options: Any) -> Plans:
    """The price of every cut point, from all on the server to all on the device."""
    return Planner(device, server, **options).plan_all(link)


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
    planner = Planner(device, server, **options)
    return planner.sweep(start, stop, rtt=rtt, downlink_ratio=downlink_ratio, radio=radio)


def holding_range(
    device: Profile, server: Profile, link: Link | str, **options: Any
) -> tuple[float, float]:
    """The uplinks, in bit/s, between which the best cut at `link` stays the best."""
    return Planner(device, server, **options).holding_range(link)


def runners_up(
    device: Profile, server: Profile, link: Link | str, count: int = 3, **options: Any
) -> list[RunnerUp]:
    """The next-best cuts, and whether each ties with the best within the measurement noise."""
    return Planner(device, server, **options).runners_up(link, count)


def pareto_front(
    device: Profile, server: Profile, link: Link | str, *, resolution: float = 0.0, **options: Any
) -> Plans:
    """The cuts that no other beats in both latency and energy, fastest first."""
    return Planner(device, server, **options).pareto_front(link, resolution=resolution)


def change_front(device: Profile, server: Profile, link: Link | str, **options: Any) -> Plans:
    """The plans that no other beats in both latency and change, fastest first."""
    return Planner(device, server, **options).change_front(link)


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
) -> RateTracePlan:
    """The best fixed cut along a rate trace, and what planning again along it would gain."""
    planner = Planner(device, server, **options)
    return planner.plan_trace(uplink, downlink, rtt=rtt, downlink_ratio=downlink_ratio, radio=radio)
