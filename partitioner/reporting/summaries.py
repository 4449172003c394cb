"""Plans, sweeps and verifications as tables and as text."""

from collections.abc import Sequence

from partitioner.core.link import Link
from partitioner.core.options import Options
from partitioner.core.plan import Plan, RunnerUp, Sweep, TracePlan
from partitioner.core.profile import LARGE_DRIFT
from partitioner.core.tabular import Row
from partitioner.core.units import format_bytes, format_number, format_rate, format_seconds
from partitioner.core.verification import Verification
from partitioner.reporting.table import Column, Kind, Table, format_value, short_number

OBJECTIVES: dict[str, Column] = {
    "latency": Column("total_s", "Total", "seconds"),
    "energy": Column("energy_j", "Energy", "joules"),
    "throughput": Column("step_s", "Per step", "seconds"),
}


def plan_row(plan: Plan) -> Row:
    """A plan's numbers, with all that is not computing as `transfer_s`."""
    return plan.rows()[0] | {"transfer_s": plan.transfer_s}


def plans_table(caption: str, plans: Sequence[Plan], best: Plan | None = None) -> Table:
    """One row for each plan, with the columns that their options call for."""
    first = plans[0]
    columns = [Column("cut", "Cut"), Column("device_s", "Device", "seconds")]
    columns += [Column("transfer_s", "Transfer", "seconds")]
    columns += [Column("edge_s", "Edge", "seconds")] * ("edge" in first.sources)
    columns += [
        Column("server_s", "Server", "seconds"),
        OBJECTIVES["latency"],
        Column("up_bytes", "Sent", "bytes"),
    ]
    columns += [OBJECTIVES["energy"]] * (first.energy_j is not None)
    columns += [OBJECTIVES["throughput"]] * (first.options.objective == "throughput")
    columns += [Column("epoch_s", "Epoch", "seconds")] * (first.epoch_s is not None)
    columns += [Column("device_memory_bytes", "Memory", "bytes")] * (
        first.options.memory_limit_bytes is not None
    )
    rows = [
        plan_row(plan)
        | {"remark": "best" if best and plan.stages == best.stages else "; ".join(plan.violations)}
        for plan in plans
    ]
    return Table(
        caption, columns + [Column("remark", "")] * any(row["remark"] for row in rows), rows
    )


def sweep_table(sweep: Sweep) -> Table:
    """The regions of a sweep."""
    columns = [
        Column("from_bps", "From", "rate"),
        Column("to_bps", "To", "rate"),
        Column("cut", "Best cut"),
        Column("up_bytes", "Sent", "bytes"),
    ]
    return Table("The best cut at each uplink, predicted.", columns, sweep.rows())


def sweep_lines(sweep: Sweep) -> list[str]:
    """All that `partitioner sweep` says."""
    plans = [region.plan for region in sweep.regions]
    link = plans[0].link
    table = sweep_table(sweep)
    rows = [row | {"remark": _remark(plan)} for row, plan in zip(table.data, plans, strict=True)]
    shape = (
        f"downlink {link.downlink_bps / link.uplink_bps:g}× the uplink, "
        f"{format_seconds(link.rtt_s)} round trip"
    )
    notes = [note for note in plans[0].notes if " leave" not in note]
    text = Table(table.caption, [*table.columns, Column("remark", "")], rows).to_text()
    return [*source_lines(plans[0]), f"  {'link:':8}{shape}", "", text, *[""] * bool(notes), *notes]


def _remark(plan: Plan) -> str:
    said = ["the raw input leaves the device"] * any(
        n.startswith("The raw input") for n in plan.notes
    )
    return "; ".join(said + ([f"gap {plan.gap:.2%} ({plan.status})"] if plan.gap else []))


def verification_table(result: Verification) -> Table:
    """Predicted against measured, in all and by part."""
    columns = [
        Column("cut", "Cut"),
        Column("predicted_s", "Predicted", "seconds"),
        Column("measured_s", "Measured", "seconds"),
        Column("error", "Error", "percent"),
    ]
    for part, title in (("device", "Dev."), ("transfer", "Link"), ("server", "Srv.")):
        columns += [
            Column(f"predicted_{part}_s", f"{title} P", "seconds"),
            Column(f"measured_{part}_s", f"{title} M", "seconds"),
        ]
    rows = result.rows()
    for row in rows:
        row["cut"] += " (chosen)" * row["chosen"] + " (not allowed)" * (not row["allowed"])
    caption = f"Predicted (P) against measured (M) step time. {verification_link(result)}"
    return Table(caption, [*columns, Column("output_error", "Output diff.", "small")], rows)


def verification_link(result: Verification) -> str:
    """One sentence on the link that was used."""
    kind = "emulated, by pacing a connection" if result.emulated else "real"
    return f"The link was {kind}: {result.link.describe()}."


def verification_lines(result: Verification) -> list[str]:
    """The verdict."""
    fastest = "the fastest" if all(cut.allowed for cut in result.cuts) else "the fastest allowed"
    if result.regret:
        ranking = (
            f"Timed again in turns, the chosen cut was {result.regret:.1%} slower than {fastest}, "
            f"{result.fastest}."
        )
    elif result.rivals:
        ranking = f"Timed again in turns, the chosen cut was {fastest}."
    elif sum(cut.allowed for cut in result.cuts) > 1:
        ranking = f"Of the cuts that were run, the chosen one was clearly {fastest}."
    else:
        ranking = "No other allowed cut was run."
    return [
        f"The prediction was off by a median {result.median_error:.1%}, and at worst by "
        f"{result.worst_error:.1%}.",
        ranking,
        *(
            f"All on the device, which uses no link, was itself off by {abs(cut.error):.1%}: the "
            "device did not run as it did when it was profiled."
            for cut in result.cuts
            if not cut.predicted.server_s and abs(cut.error) > LARGE_DRIFT
        ),
    ]


def source_lines(plan: Plan) -> list[str]:
    """What was planned, and where each machine's times come from."""
    sources = (f"  {machine + ':':8}{source}" for machine, source in plan.sources.items())
    return [f"{plan.model}, {plan.mode}", *sources]


def link_lines(plan: Plan) -> list[str]:
    """The link of each hop."""
    onward = plan.options.edge_link
    return [
        f"  {'link:':8}{plan.link.describe()}",
        *([f"  {'onward:':8}{onward.describe()}"] if onward else []),
    ]


def for_objective(options: Options) -> str:
    """What follows "the best cut", where that is not simply the fastest."""
    return "" if options.objective == "latency" else f" for {options.objective}"


def verdict(plan: Plan) -> str:
    """The cut, and how sure it is."""
    cut = plan.cut if plan.is_split else f"do not split: {plan.cut}"
    if plan.status == "priced":
        return f"Cut: {cut}"
    aim = for_objective(plan.options)
    if plan.status == "time limit":
        return (
            f"Best cut found{aim}: {cut} (the time limit stopped the search; the gap is "
            f"{plan.gap:.2%})"
        )
    return f"Best cut{aim}: {cut}" + (
        f" (proven within {format_number(100 * plan.gap, 1)}%)" if plan.gap else ""
    )


def plan_lines(plan: Plan) -> list[str]:
    """All that `partitioner plan` says about one plan."""
    lines = [*source_lines(plan), *link_lines(plan), "", verdict(plan)]
    for crossing in plan.crossing:
        back = f", and {format_bytes(crossing.gradient_bytes)} of gradient back" * bool(
            crossing.gradient_bytes
        )
        lines.append(
            f"  {crossing.source} to {crossing.destination}: {crossing.tensor}, "
            f"{format_bytes(crossing.size_bytes)}{back}"
        )
    counts = {m: sum(len(s.nodes) for s in plan.stages if s.machine == m) for m in plan.sources}
    # The times up and down are those of both hops, and the bytes those of the first.
    hop = " on the first hop" if "edge" in counts else ""
    parts: list[tuple[str, float | None, str]] = [
        ("device", plan.device_s, f"{counts['device']} nodes"),
        ("up", plan.up_s, format_bytes(plan.up_bytes) + hop),
        *([("edge", plan.edge_s, f"{counts['edge']} nodes")] if "edge" in counts else []),
        ("server", plan.server_s, f"{counts['server']} nodes"),
        ("down", plan.down_s, format_bytes(plan.down_bytes) + hop),
        *([("round trip", plan.round_trip_s, "")] * bool(plan.round_trip_s)),
        *([("packing", plan.packing_s, "")] * bool(plan.packing_s)),
        ("total", plan.total_s, ""),
    ]
    baselines_s = {"device": plan.baselines.all_device_s, "server": plan.baselines.all_server_s}
    for machine, baseline_s in baselines_s.items():
        parts.append((f"all on the {machine}", baseline_s, _against(plan, machine, baseline_s)))
    lines += ["", "Predicted time for one step"]
    lines += [
        f"  {name:18}{format_value(s, 'seconds'):>9}  {remark}".rstrip()
        for name, s, remark in parts
    ]
    extras: list[tuple[str, float | None, Kind]] = [
        (
            "If a client overlapped its steps, one would end every",
            plan.step_s if plan.options.objective == "throughput" else None,
            "seconds",
        ),
        (
            f"One epoch of {plan.options.epoch_samples} samples, a step at a time, takes",
            plan.epoch_s,
            "seconds",
        ),
        ("The device's energy for one step is", plan.energy_j, "joules"),
        (
            "The device's tensors peak at",
            plan.device_memory_bytes if plan.options.memory_limit_bytes else None,
            "bytes",
        ),
    ]
    said = [
        f"{start} {format_value(value, kind)}."
        for start, value, kind in extras
        if value is not None
    ]
    return lines + [""] * bool(said or plan.notes) + said + list(plan.notes)


def _against(plan: Plan, machine: str, baseline_s: float | None) -> str:
    if baseline_s is None:
        return "not measured"
    remarks = [f"{format_number(baseline_s / plan.total_s)}× the total"] if plan.total_s else []
    if machine in plan.baselines.forbidden:
        remarks.append("not allowed")
    return ", ".join(remarks)


def range_line(link: Link, low_bps: float, high_bps: float) -> str:
    """The uplinks over which a plan at `link` holds, and the downlinks that go with them."""
    ratio = link.downlink_bps / link.uplink_bps
    downlinks = _bounds(low_bps * ratio, high_bps * ratio)
    return (
        f"This cut is the best at every uplink{_bounds(low_bps, high_bps)}, if the downlink "
        f"changes with it{downlinks} ({short_number(ratio)}× the uplink) and the round trip stays "
        f"{format_seconds(link.rtt_s)}."
    )


def _bounds(low_bps: float, high_bps: float) -> str:
    """Such as ` from 1 Mbit/s up to 5 Mbit/s`, without an end that is 0 or infinite."""
    start = f" from {format_rate(low_bps)}" if low_bps else ""
    end = f" up to {format_rate(high_bps)}" if high_bps < float("inf") else ""
    return start + end


def runners_up_table(runners_up: Sequence[RunnerUp]) -> Table:
    """The next-best cuts."""
    table = plans_table("Runners-up", [runner.plan for runner in runners_up])
    words = {True: "ties within the noise", False: "", None: "no samples to judge noise by"}
    rows = [row | {"remark": words[r.tied]} for row, r in zip(table.data, runners_up, strict=True)]
    return Table(table.caption, [*table.columns, Column("remark", "")], rows)


def trace_lines(result: TracePlan) -> list[str]:
    """The fixed cut, and what planning again would gain."""
    kind = OBJECTIVES[result.fixed.options.objective].kind
    among = "" if result.fixed.status == "optimal" else " of those tried"
    return [
        *plan_lines(result.fixed),
        "",
        f"That is the best fixed cut{among} over the trace's {format_seconds(result.duration_s)}. "
        "A step's figures are means, and the link has the steady rates that give them.",
        f"Choosing again in each interval, with the rates ahead known, would switch "
        f"{result.switches} times and average {format_value(result.replanned, kind)}, a gain of "
        f"{result.gain:.1%} before the cost of switching.",
    ]
