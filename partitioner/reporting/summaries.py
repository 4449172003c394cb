"""Plans and sweeps as tables and as text."""

from collections.abc import Iterable, Iterator, Sequence

from partitioner.core.link import Link
from partitioner.core.options import Options
from partitioner.core.plan import Plan, RateTracePlan, RunnerUp, Sweep
from partitioner.core.units import format_bytes, format_number, format_rate, format_seconds
from partitioner.reporting.compression import CHANGE, CODEC, change_sentence
from partitioner.reporting.table import Column, Table, format_value, short_number

OBJECTIVES: dict[str, Column] = {
    "latency": Column("total_s", "Total", "seconds"),
    "energy": Column("energy_j", "Energy", "joules"),
    "throughput": Column("step_s", "Per step", "seconds"),
}


def plans_table(caption: str, plans: Sequence[Plan], best: Plan | None = None) -> Table:
    """One row for each plan, with the columns that their options call for."""
    first = plans[0]
    columns = [Column("cut", "Cut")]
    if first.calibrated_on:
        columns += [CODEC, CHANGE]
    if first.options.micro_batches != 1:
        columns.append(Column("micro_batches", "Micro-batches"))
    columns.append(Column("device_s", "Device", "seconds"))
    columns.append(Column("transfer_s", "Transfer", "seconds"))
    if "edge" in first.sources:
        columns.append(Column("edge_s", "Edge", "seconds"))
    columns.append(Column("server_s", "Server", "seconds"))
    if first.options.micro_batches != 1:
        columns.append(Column("overlap_s", "Overlap", "seconds"))
    columns += [OBJECTIVES["latency"], Column("up_bytes", "Sent", "bytes")]
    if first.energy_j is not None:
        columns.append(OBJECTIVES["energy"])
    if first.options.objective == "throughput":
        columns.append(OBJECTIVES["throughput"])
    if first.epoch_s is not None:
        columns.append(Column("epoch_s", "Epoch", "seconds"))
    if first.options.memory_limit_bytes is not None:
        columns.append(Column("device_memory_bytes", "Memory", "bytes"))
    rows = []
    for plan in plans:
        remark = "best" if best and plan.runs_like(best) else "; ".join(plan.violations)
        rows.append(plan.rows()[0] | {"transfer_s": plan.transfer_s, "remark": remark})
    if any(row["remark"] for row in rows):
        columns.append(Column("remark", ""))
    return Table(caption, columns, rows)


def _with_remarks(table: Table, remarks: Iterable[str]) -> Table:
    rows = [row | {"remark": remark} for row, remark in zip(table.data, remarks, strict=True)]
    return Table(table.caption, [*table.columns, Column("remark", "")], rows)


def sweep_table(sweep: Sweep) -> Table:
    """The regions of a sweep."""
    columns = [
        Column("from_bps", "From", "rate"),
        Column("to_bps", "To", "rate"),
        Column("cut", "Best cut"),
        Column("up_bytes", "Sent", "bytes"),
    ]
    if sweep.regions[0].plan.calibrated_on:
        columns += [CODEC, CHANGE]
    return Table("The best cut at each uplink, predicted.", columns, sweep.rows())


def sweep_lines(sweep: Sweep) -> list[str | Table]:
    """All that `partitioner sweep` says."""
    plans = [region.plan for region in sweep.regions]
    link = plans[0].link
    table = _with_remarks(sweep_table(sweep), map(_remark, plans))
    shape = (
        f"downlink {link.downlink_bps / link.uplink_bps:g}× the uplink, "
        f"{format_seconds(link.rtt_s)} round trip"
    )
    lines: list[str | Table] = [*source_lines(plans[0]), f"  {'link:':8}{shape}", "", table]
    # What leaves the device differs from region to region.
    notes = plans[0].notes_without("raw_input", "labels")
    return [*lines, "", *notes] if notes else lines


def _remark(plan: Plan) -> str:
    said = ["the raw input leaves the device"] if "raw_input" in plan.note_kinds else []
    if plan.gap:
        said.append(f"gap {plan.gap:.2%} ({plan.status})")
    return "; ".join(said)


def source_lines(plan: Plan) -> list[str]:
    """What was planned, and where each machine's times come from."""
    sources = (f"  {machine + ':':8}{source}" for machine, source in plan.sources.items())
    return [f"{plan.model}, {plan.mode}", *sources]


def for_objective(options: Options) -> str:
    """What follows "the best cut", where that is not simply the fastest."""
    return "" if options.objective == "latency" else f" for {options.objective}"


def verdict(plan: Plan) -> str:
    """The cut, and how sure it is."""
    cut = plan.label if plan.is_split else f"do not split: {plan.label}"
    if plan.status == "priced":
        return f"Cut: {cut}"
    aim = for_objective(plan.options)
    if plan.status == "time limit":
        return (
            f"Best cut found{aim}: {cut} (the time limit stopped the search; the gap is "
            f"{plan.gap:.2%})"
        )
    proof = f" (proven within {format_number(100 * plan.gap, 1)}%)" if plan.gap else ""
    return f"Best cut{aim}: {cut}{proof}"


def plan_lines(plan: Plan) -> list[str]:
    """All that `partitioner plan` says about one plan."""
    lines = [*source_lines(plan), f"  {'link:':8}{plan.link.describe()}"]
    if onward := plan.options.edge_link:
        lines.append(f"  {'onward:':8}{onward.describe()}")
    lines += ["", verdict(plan)]
    for crossing in plan.crossing:
        size = format_bytes(crossing.size_bytes)
        if crossing.codec:
            size += f" as {crossing.codec}"
        if crossing.gradient_bytes:
            size += f", and {format_bytes(crossing.gradient_bytes)} of gradient back"
        if crossing.gradient_codec:
            size += f" as {crossing.gradient_codec}"
        lines.append(f"  {crossing.source} to {crossing.destination}: {crossing.tensor}, {size}")
    lines += ["", "Predicted time for one step"]
    for name, time_s, remark in _times(plan):
        lines.append(f"  {name:18}{format_value(time_s, 'seconds'):>9}  {remark}".rstrip())
    said = [*_other_figures(plan), *plan.notes]
    return [*lines, "", *said] if said else lines


def _times(plan: Plan) -> Iterator[tuple[str, float | None, str]]:
    """Each part of a step, the total and the baselines, with a remark on each."""
    counts = {m: sum(len(s.nodes) for s in plan.stages if s.machine == m) for m in plan.sources}
    # The times up and down are those of both hops, and the bytes those of the first.
    hop = " on the first hop" if "edge" in counts else ""
    yield "device", plan.device_s, f"{counts['device']} nodes"
    yield "up", plan.up_s, format_bytes(plan.up_bytes) + hop
    if "edge" in counts:
        yield "edge", plan.edge_s, f"{counts['edge']} nodes"
    yield "server", plan.server_s, f"{counts['server']} nodes"
    yield "down", plan.down_s, format_bytes(plan.down_bytes) + hop
    if plan.round_trip_s:
        yield "round trip", plan.round_trip_s, ""
    if plan.packing_s:
        yield "packing", plan.packing_s, ""
    if plan.micro_batches > 1:
        yield "less overlap", plan.overlap_s, "parts that run at the same time"
    yield "total", plan.total_s, ""
    baselines = plan.baselines
    if plan.micro_batches > 1:
        against = "no cut is allowed"
        if baselines.sequential_s is not None:
            against = _against(plan, baselines.sequential_s, False)
        yield "best sequential", baselines.sequential_s, against
    baselines_s = {"device": baselines.all_device_s, "server": baselines.all_server_s}
    for machine, baseline_s in baselines_s.items():
        is_forbidden = machine in baselines.forbidden
        yield f"all on the {machine}", baseline_s, _against(plan, baseline_s, is_forbidden)
    if baselines.compressed_input_s is not None:
        against = _against(plan, baselines.compressed_input_s, baselines.compressed_input_forbidden)
        yield (
            "compressed input",
            baselines.compressed_input_s,
            f"{against}, as {baselines.compressed_input_codec}",
        )
    if baselines.uncompressed_s is not None:
        yield (
            "best uncompressed",
            baselines.uncompressed_s,
            _against(plan, baselines.uncompressed_s, False),
        )


def _other_figures(plan: Plan) -> Iterator[str]:
    options = plan.options
    if plan.batch_size and (options.batch_size or options.micro_batches != 1):
        yield _batch_sentence(plan, plan.batch_size)
    if plan.compression and plan.calibrated_on and plan.compression.change.bound:
        yield change_sentence(plan.compression.change, plan.calibrated_on)
    elif plan.calibrated_on:
        yield "Nothing is rounded, so no answer changes."
    if options.objective == "throughput":
        step = format_seconds(plan.step_s)
        if plan.mode == "inference":
            yield f"In a stream, a step ends every {step}."
        else:
            yield f"If a client overlapped its steps, one would end every {step}."
    if plan.epoch_s is not None:
        epoch = format_seconds(plan.epoch_s)
        yield f"One epoch of {options.epoch_samples} samples, a step at a time, takes {epoch}."
    if plan.energy_j is not None:
        yield f"The device's energy for one step is {format_value(plan.energy_j, 'joules')}."
    if options.memory_limit_bytes:
        yield f"The device's tensors peak at {format_value(plan.device_memory_bytes, 'bytes')}."


def _batch_sentence(plan: Plan, batch_size: int) -> str:
    said = f"A step takes a batch of {batch_size}"
    if plan.micro_batches > 1:
        said += f" in {plan.micro_batches} micro-batches of {batch_size // plan.micro_batches}"
    if step_s := plan.step_s if plan.options.objective == "throughput" else plan.total_s:
        said += f", which is {format_number(batch_size / step_s)} samples a second"
    if plan.micro_batches > 1:
        return f"{said}. The baselines have no micro-batches."
    return f"{said}."


def _against(plan: Plan, baseline_s: float | None, is_forbidden: bool) -> str:
    if baseline_s is None:
        return "not measured"
    remarks = [f"{format_number(baseline_s / plan.total_s)}× the total"] if plan.total_s else []
    if is_forbidden:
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
    return _with_remarks(table, (words[runner.tied] for runner in runners_up))


def rate_trace_lines(result: RateTracePlan) -> list[str]:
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
