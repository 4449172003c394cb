"""The tables of a report, which are also the data behind its figures."""

import itertools
from dataclasses import replace

import numpy as np

from partitioner.core.calibration import MEANINGS
from partitioner.core.tabular import Row
from partitioner.core.units import format_share
from partitioner.reporting.compression import BOUND, CHANGE, CODEC, change_cells, data_of
from partitioner.reporting.study import BASELINES, Answer, Study
from partitioner.reporting.summaries import OBJECTIVES, for_objective, plans_table, sweep_table
from partitioner.reporting.table import Column, Table, short_number

_SHORT = {"device": "Dev.", "edge": "Edge", "server": "Srv.", "forward": "fwd", "backward": "bwd"}


def provenance(study: Study) -> str:
    """One sentence on where each machine's times come from."""
    sources = study.answers[0].best.sources
    return f"Times of the {'; of the '.join(f'{m}: {source}' for m, source in sources.items())}."


def change_terms(studies: list[Study]) -> str:
    """What ends the caption of a table with codecs. It starts with a space, unless it is empty."""
    bases = [study.case.calibration.basis for study in studies if study.case.calibration]
    if not bases:
        return ""
    meanings = " or the ".join(dict.fromkeys(MEANINGS[basis.measure] for basis in bases))
    data = f", measured on {data_of(bases[0])}" if len(set(map(data_of, bases))) == 1 else ""
    budget = next(study.max_change for study in studies if study.max_change is not None)
    said = (
        f" The change is the {meanings}{data}, and a plan is allowed if the bound on it is at most "
        f"{format_share(budget)}. A cut with no codec is uncompressed."
    )
    if len(bases) < len(studies):
        said += " A workload with no change has no calibration."
    return said


def _leading_columns(studies: list[Study]) -> list[Column]:
    workload = [Column("workload", "Workload")] if len(studies) > 1 else []
    return [*workload, Column("link", "Link")]


def _cost_columns(objective: str) -> list[Column]:
    return list(dict.fromkeys((OBJECTIVES["latency"], OBJECTIVES[objective])))


def _best_row(answer: Answer) -> Row:
    row = {"workload": answer.workload, "link": answer.link_name} | answer.best.rows()[0]
    row |= {f"over_{key}": answer.speedup(key) for key in answer.baselines}
    row["forbidden"] = ", ".join(answer.best.baselines.forbidden)
    return row


def best_cuts(studies: list[Study]) -> Table:
    """The best cut of each workload at each link, and what it gains."""
    objective = studies[0].recipe.options.objective
    rows = [_best_row(answer) for study in studies for answer in study.answers]
    columns = [*_leading_columns(studies), Column("cut", "Best cut"), *_cost_columns(objective)]
    titles = ("vs. device", "vs. server", "vs. single")
    columns += [
        Column(f"over_{key}", title, "factor") for key, title in zip(BASELINES, titles, strict=True)
    ]
    caption = (
        f"The best cut for {objective}, and its predicted gain over all on the device, all on the "
        "server and the best single-tensor cut."
    )
    if any(row["forbidden"] for row in rows):
        columns.append(Column("forbidden", "Not allowed"))
        caption += " The last column names the baselines that break a constraint."
    return Table(caption, columns, rows)


def best_compressed(studies: list[Study]) -> Table:
    """As `best_cuts`, with a calibration. It has room for only the two strongest baselines."""
    objective = studies[0].recipe.options.objective
    rows = []
    for answer in (answer for study in studies for answer in study.answers):
        sent_whole = answer.baselines["compressed_input"]
        row = _best_row(answer) | {"codec": answer.best.codec} | change_cells(answer.best)
        row["compressed_input_codec"] = sent_whole.codec if sent_whole else None
        row["compressed_input_remark"] = (
            "not allowed" if sent_whole and sent_whole.violations else ""
        )
        rows.append(row)
    columns = [
        *_leading_columns(studies),
        Column("cut", "Best cut"),
        CODEC,
        CHANGE,
        BOUND,
        *_cost_columns(objective),
        Column("over_uncompressed", "vs. uncomp.", "factor"),
        Column("over_compressed_input", "vs. input", "factor"),
    ]
    if any(row["compressed_input_remark"] for row in rows):
        columns.append(Column("compressed_input_remark", "Input sent"))
    caption = (
        f"The best cut and codec for {objective}, and the predicted gain over the best "
        "uncompressed cut and over all on the server with the best compressed input."
    )
    return Table(caption + change_terms(studies), columns, rows)


def baselines(studies: list[Study]) -> Table:
    """With a calibration: the plan behind each baseline, since it may be compressed too."""
    objective = studies[0].recipe.options.objective
    rows = [
        {"workload": answer.workload, "link": answer.link_name, "baseline": name}
        | {"codec": plan.codec}
        | plan.rows()[0]
        | {"gain": answer.speedup(key), "remark": "not allowed" if plan.violations else ""}
        for study in studies
        for answer in study.answers
        for key, name in study.baseline_names.items()
        if (plan := answer.baselines[key])
    ]
    columns = [*_leading_columns(studies), Column("baseline", "Baseline"), Column("cut", "Cut")]
    columns += [CODEC, CHANGE, *_cost_columns(objective), Column("gain", "Gain", "factor")]
    if any(row["remark"] for row in rows):
        columns.append(Column("remark", ""))
    caption = f"Each baseline, and the best plan's predicted gain in {objective} over it."
    return Table(caption + change_terms(studies), columns, rows)


def cuts(study: Study, link: int, *, every: bool = False) -> Table:
    """One link's cut points or, where they are too many and not `every`, those of the figure."""
    answer = study.answers[link]
    shown = (column.plans[link] for column in study.cut_columns)
    plans = list(study.cut_points[link]) if every else [plan for plan in shown if plan]
    caption = f"Predicted time of one step at {cut_scope(study)}, over {answer.link_name}."
    if study.case.calibration:
        caption += f" Each has its best allowed codec.{change_terms([study])}"
    return plans_table(caption, plans, answer.best)


def cut_scope(study: Study) -> str:
    """Which cuts a figure or a table shows."""
    if not study.is_grouped:
        return "each cut"
    sampled = f", of one cut point in {study.stride}" if study.stride > 1 else ""
    return (
        "selected cuts (both ends, the best cuts, and from each other group of layers the cheapest "
        f"over {study.answers[0].link_name}{sampled})"
    )


def layers(study: Study) -> Table:
    """Forward and backward time on each machine, for each group, with their quartiles."""
    cost = study.problem.cost
    graph = study.graph
    phases = ("forward", "backward") if cost.training else ("forward",)
    rows: list[Row] = []
    for group in study.groups:
        made = graph.products[group.nodes[-1]]
        row: Row = {
            "layer": group.label,
            "output_bytes": sum(graph.tensors[t].size_bytes for t in made),
        }
        for machine, timings in zip(cost.machines, cost.timings, strict=True):
            own = [timings[node] for node in group.nodes]
            for phase in phases if all(own) else ():
                row[f"{machine}_{phase}_s"] = sum(getattr(t, f"{phase}_s") for t in own)
                samples_s = np.sum([getattr(t, f"{phase}_samples_s") for t in own], axis=0)
                if len(samples_s) > 1:
                    # A time is a scaled median, so its quartiles are scaled with it.
                    low, median, high = np.percentile(samples_s, [25, 50, 75]).tolist()
                    scale = row[f"{machine}_{phase}_s"] / median if median else 1.0
                    row[f"{machine}_{phase}_q1_s"] = scale * low
                    row[f"{machine}_{phase}_q3_s"] = scale * high
        rows.append(row)
    columns = [Column("layer", "Layer")]
    for machine, phase in itertools.product(cost.machines, phases):
        columns.append(
            Column(f"{machine}_{phase}_s", f"{_SHORT[machine]} {_SHORT[phase]}", "seconds")
        )
    columns.append(Column("output_bytes", "Output", "bytes"))
    subject = "layer, and the size of its output"
    if study.is_grouped:
        subject = "group of layers, and the size of its last output"
    caption = f"The {' and '.join(phases)} time of each {subject}. {provenance(study)}"
    if study.case.calibration:
        caption += " Sizes are before compression."
    return Table(caption, columns, rows)


def regions(study: Study) -> Table:
    """The sweep."""
    caption = f"{study.case.name}: the best cut at each uplink, predicted. {sweep_terms(study)}"
    return replace(sweep_table(study.sweep), caption=caption + change_terms([study]))


def sweep_terms(study: Study) -> str:
    """What a sweep varies beside the uplink, and what it holds fixed."""
    link = study.recipe.links[0]
    deadline = "" if study.recipe.options.deadline_s is None else " The deadline is left out."
    ratio = link.downlink_bps / link.uplink_bps
    return (
        f"The downlink changes with the uplink, and is {short_number(ratio)} times it throughout. "
        f"The round trip stays {short_number(1e3 * link.rtt_s)} ms.{deadline}"
    )


def curve(study: Study) -> list[Row]:
    """Latency against the uplink."""
    rows = []
    for plan in study.curve:
        others = plan.baselines
        row = {"uplink_bps": plan.link.uplink_bps, "cut": plan.cut} | change_cells(plan)
        row["total_s"] = plan.total_s
        row |= {"all_device_s": others.all_device_s, "all_server_s": others.all_server_s}
        row["forbidden"] = ", ".join(others.forbidden)
        if plan.calibrated_on:
            row["uncompressed_s"] = others.uncompressed_s
            row["compressed_input_s"] = others.compressed_input_s
            row["compressed_input_codec"] = others.compressed_input_codec
            row["compressed_input_forbidden"] = others.compressed_input_forbidden
        rows.append(row)
    return rows


def front(study: Study) -> Table:
    """The cuts that no other beats in both latency and energy."""
    rows = [
        {"link": answer.link_name} | plan.rows()[0]
        for answer, plans in zip(study.answers, study.fronts, strict=True)
        for plan in plans
    ]
    caption = "Cuts that no other beats in both predicted latency and modelled device energy."
    if not study.problem.search.cut_list:
        caption += " Cuts within a tenth of the span in latency of a listed one are left out."
    names = [Column("link", "Link"), Column("cut", "Cut")]
    if study.case.calibration:
        names += [CODEC, CHANGE]
        caption += change_terms([study])
    return Table(caption, [*names, OBJECTIVES["latency"], OBJECTIVES["energy"]], rows)


def change_front(study: Study, link: int) -> Table:
    """One link's plans that no other beats in both latency and change."""
    answer = study.answers[link]
    uncompressed = answer.baselines["uncompressed"]
    rows = []
    for plan in study.change_fronts[link]:
        remarks = ["over the budget"] if plan.violations else []
        if plan.runs_like(answer.best):
            remarks.append("chosen")
        if uncompressed and plan.runs_like(uncompressed):
            remarks.append("best uncompressed")
        rows.append(plan.rows()[0] | change_cells(plan) | {"remark": ", ".join(remarks)})
    columns = [
        Column("cut", "Cut"),
        CODEC,
        Column("up_bytes", "Sent", "bytes"),
        OBJECTIVES["latency"],
        CHANGE,
        Column("change_low", "95% from", "share"),
        Column("change_high", "to", "share"),
        BOUND,
        Column("remark", ""),
    ]
    caption = (
        f"{study.case.name} over {answer.link_name}: the plans that no other beats in both "
        "predicted latency and the bound on the change, with the chosen plan and the best "
        f"uncompressed cut{for_objective(study.recipe.options)}.{change_terms([study])}"
    )
    return Table(caption, columns, rows)
