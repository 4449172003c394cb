"""The commands that answer questions from saved profiles."""

import math
from pathlib import Path
from typing import Annotated, Any

from partitioner.cli.option_groups import option
from partitioner.cli.options import (
    DeviceProfile,
    DownlinkRates,
    Every,
    Json,
    LinkOptions,
    OptionalOutput,
    PlanningOptions,
    RadioName,
    Rtt,
    ServerProfile,
    SweepStart,
    SweepStop,
    parse_radio,
)
from partitioner.cli.terminal import captioned, say, say_json
from partitioner.core.errors import PartitionerError
from partitioner.core.files import check_replaceable
from partitioner.core.link import Link
from partitioner.core.plan import Plan


def plan(
    device: DeviceProfile,
    server: ServerProfile,
    link: LinkOptions,
    planning: PlanningOptions,
    at: Annotated[
        list[str] | None, option("NODE", "Price the cut after this node; twice for three stages.")
    ] = None,
    every: Every = False,
    holds: Annotated[
        bool,
        option(
            None,
            "Also give the rates over which the best cut holds, both ways in proportion.",
            "--range",
        ),
    ] = False,
    runners_up: Annotated[
        int, option("N", "Also give the next N cuts, and which tie within the noise.")
    ] = 0,
    pareto: Annotated[
        bool,
        option(
            None,
            "Also give latency against energy or, with a calibration, against change.",
            "--pareto",
        ),
    ] = False,
    uplink_rates: Annotated[
        Path | None, option("FILE", "In place of a link: the uplink over time.", "--trace")
    ] = None,
    downlink_rates: DownlinkRates = None,
    as_json: Json = False,
    output: OptionalOutput = None,
) -> None:
    """Find the best cut.

    Example: partitioner plan pi.json gpu.json --link 4g --private input
    """
    from partitioner import reporting
    from partitioner.planning import Planner, RateTraceProblem

    if output:
        check_replaceable(output, Plan)
    planner = Planner(**planning.profiles(device, server), **planning.keywords())
    extra: dict[str, Any] = {}
    if at and (holds or runners_up):
        raise PartitionerError("--range and --runners-up are about the best cut. Leave out --at.")
    changing = None
    if uplink_rates or downlink_rates:
        from partitioner.importers import import_trace

        if not uplink_rates or at or holds or link.link or link.uplink or link.downlink:
            raise PartitionerError(
                "--trace gives the uplink, and takes no other rate, --at or --range."
            )
        up = import_trace(uplink_rates)
        down = import_trace(downlink_rates) if downlink_rates else None
        unit_link = Link(1.0, rtt=link.rtt or 0, radio=parse_radio(link.radio))
        changing = RateTraceProblem(planner.problem, unit_link, up, down)
        along = changing.best()
        result = along.fixed
        lines = reporting.rate_trace_lines(along)
        extra["trace"] = {key: getattr(along, key) for key in along.__struct_fields__[1:]}
    else:
        result = planner.plan(link.one(), at or None)
        lines = reporting.plan_lines(result)

    tables = []
    if holds:
        low_bps, high_bps = planner.holding_range(result.link)
        extra["range"] = {
            "from_bps": low_bps,
            "to_bps": high_bps if high_bps < math.inf else None,
            "downlink_ratio": result.link.downlink_bps / result.link.uplink_bps,
        }
        lines.append(reporting.range_line(result.link, low_bps, high_bps))
    if runners_up:
        if changing:
            others = changing.runners_up(runners_up)
        else:
            others = planner.runners_up(result.link, runners_up)
        extra["runners_up"] = others
        if others:
            tables.append(reporting.runners_up_table(others))
    if pareto and result.calibrated_on:
        front = changing.change_front() if changing else planner.change_front(result.link)
        extra["change_front"] = list(front)
        tables.append(
            reporting.plans_table("The latency-change front", front, None if at else result)
        )
    if pareto and (result.energy_j is not None or not result.calibrated_on):
        front = changing.pareto_front() if changing else planner.pareto_front(result.link)
        extra["pareto"] = list(front)
        tables.append(reporting.plans_table("The latency-energy front", front))
    if every:
        points = changing.cut_points() if changing else planner.plan_all(result.link)
        extra["cuts"] = [p.rows()[0] | {"device_nodes": p.device_nodes} for p in points if as_json]
        tables.append(reporting.plans_table("Every cut point", points, None if at else result))
    if output:
        result.save(output)
    if as_json:
        return say_json(result, **extra)
    return say(*lines, *captioned(tables))


def sweep(
    device: DeviceProfile,
    server: ServerProfile,
    planning: PlanningOptions,
    start: SweepStart = "100kbps",
    stop: SweepStop = "1Gbps",
    downlink_ratio: Annotated[
        float, option("K", "The downlink as a multiple of the uplink. Default: 1.")
    ] = 1.0,
    rtt: Rtt = None,
    radio: RadioName = None,
    as_json: Json = False,
) -> None:
    """Find the exact uplinks at which the best cut changes. The downlink changes in proportion.

    Example: partitioner sweep pi.json gpu.json --from 100kbps --to 1Gbps --rtt 30ms
    """
    from partitioner import reporting
    from partitioner.planning import Planner

    planner = Planner(**planning.profiles(device, server), **planning.keywords())
    result = planner.sweep(
        start, stop, rtt=rtt or 0, downlink_ratio=downlink_ratio, radio=parse_radio(radio)
    )
    if as_json:
        return say_json(result)
    return say(*reporting.sweep_lines(result))
