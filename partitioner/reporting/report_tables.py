"""The tables of a report, which are also the data behind its figures."""

import itertools
from dataclasses import replace

import numpy as np

from partitioner.core.tabular import Row
from partitioner.reporting.study import BASELINES, Study
from partitioner.reporting.summaries import OBJECTIVES, plans_table, sweep_table
from partitioner.reporting.table import Column, Table, short_number

_SHORT = {"device": "Dev.", "edge": "Edge", "server": "Srv.", "forward": "fwd", "backward": "bwd"}


def provenance(study: Study) -> str:
    """One sentence on where each machine's times come from."""
    sources = study.answers[0].best.sources
    return f"Times of the {'; of the '.join(f'{m}: {source}' for m, source in sources.items())}."


def best_cuts(studies: list[Study]) -> Table:
    """The best cut of each workload at each link, and what it gains."""
    objective = studies[0].recipe.options.objective
    rows = [
        {"workload": study.case.name, "link": answer.link_name}
        | answer.best.rows()[0]
        | {f"over_{key}": answer.speedup(key) for key in BASELINES}
        | {"forbidden": ", ".join(answer.best.baselines.forbidden)}
        for study in studies
        for answer in study.answers
    ]
    columns = [Column("workload", "Workload")] if len(studies) > 1 else []
    columns += [
        Column("link", "Link"),
        Column("cut", "Best cut"),
        *dict.fromkeys((OBJECTIVES["latency"], OBJECTIVES[objective])),
    ]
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


def cuts(study: Study, link: int, *, every: bool = False) -> Table:
    """One link's cut points or, where they are too many and not `every`, those of the figure."""
    answer = study.answers[link]
    shown = (column.plans[link] for column in study.cut_columns)
    plans = list(study.cut_points[link]) if every else [plan for plan in shown if plan]
    caption = f"Predicted time of one step at {cut_scope(study)}, over {answer.link_name}."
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
    return Table(caption, columns, rows)


def regions(study: Study) -> Table:
    """The sweep."""
    caption = f"{study.case.name}: the best cut at each uplink, predicted. {sweep_terms(study)}"
    return replace(sweep_table(study.sweep), caption=caption)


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
    return [
        {"uplink_bps": plan.link.uplink_bps, "cut": plan.cut, "total_s": plan.total_s}
        | {"all_device_s": plan.baselines.all_device_s, "all_server_s": plan.baselines.all_server_s}
        | {"forbidden": ", ".join(plan.baselines.forbidden)}
        for plan in study.curve
    ]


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
    return Table(caption, [*names, OBJECTIVES["latency"], OBJECTIVES["energy"]], rows)
