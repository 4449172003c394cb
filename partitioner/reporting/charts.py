"""The report's charts."""

import math
from typing import Any

import numpy as np

from partitioner.core.plan import Plan
from partitioner.core.units import format_number
from partitioner.core.verification import Verification
from partitioner.reporting.canvas import (
    CROSS,
    DARK,
    LIGHT,
    MACHINE_COLOURS,
    MIDDLE,
    RING,
    STAR,
    PaperFigure,
    label,
    legend_above,
    logarithmic,
    name_columns,
    outlined,
    page,
    styled,
)
from partitioner.reporting.compression import change_words, full_name
from partitioner.reporting.letters import Letters
from partitioner.reporting.study import Answer, Study, forbidden_baselines
from partitioner.reporting.summaries import for_objective
from partitioner.reporting.table import Table, unit_for

# Bars past this multiple of the best are cut short, so that the best stays visible.
TALLEST = 12
_TALLEST_FIGURE_IN = 6.9
_UNCOMPRESSED: dict[str, Any] = {"color": "0.25", "linestyle": "-.", "linewidth": 0.7}
_BASELINE_LINES: dict[str, dict[str, Any]] = {
    "all_device": {"color": DARK, "linestyle": "--", "linewidth": 1.2},
    "all_server": {"color": MIDDLE, "linestyle": ":", "linewidth": 1.2},
    "uncompressed": _UNCOMPRESSED,
    "compressed_input": {"color": MIDDLE, "linestyle": "-", "linewidth": 0.7},
}
_LETTER: dict[str, Any] = {"textcoords": "offset points", "bbox": {"color": "white", "pad": 0}}
_MARKS = list(map(outlined, "os^Dv>", [DARK, LIGHT, MIDDLE] * 2))


def _bars(axes: Any, x: Any, heights: Any, width: float, colour: str, **options: Any) -> None:
    axes.bar(x, heights, width, color=colour, edgecolor="black", linewidth=0.25, **options)


def _quartiles(axes: Any, x: Any, low: Any, high: Any) -> None:
    if np.isfinite(low).any():
        lines = {"ecolor": "black", "elinewidth": 0.5, "capsize": 1, "capthick": 0.5}
        axes.errorbar(x, (low + high) / 2, (high - low) / 2, fmt="none", **lines)


@styled
def cuts(study: Study, letters: Letters) -> PaperFigure:
    """Latency at each cut, stacked, with a panel for each link. A compressed bar has a letter."""
    width_in = study.recipe.width_in
    figure, panels = page(width_in, 1, len(study.answers))
    aim = for_objective(study.recipe.options)
    parts = {"device_s": ("Device", DARK), "transfer_s": ("Transfer", LIGHT)}
    parts |= {
        f"{m}_s": (m.capitalize(), MACHINE_COLOURS[m]) for m in study.problem.cost.machines[1:]
    }
    for link, (axes, answer) in enumerate(zip(panels, study.answers, strict=True)):
        row = [column.plans[link] for column in study.cut_columns]
        positions, plans = zip(*((k, plan) for k, plan in enumerate(row) if plan), strict=True)
        unit, factor = unit_for("seconds", [answer.best.total_s])
        x = np.array(positions)
        top = np.zeros(len(plans))
        for part, (name, colour) in parts.items():
            heights = np.array([getattr(plan, part) for plan in plans]) / factor
            _bars(axes, x, heights, 0.8, colour, bottom=top, label=name)
            top += heights
        best = answer.best.total_s / factor
        ceiling = min(top.max(), TALLEST * best) or 1.0
        tips = np.minimum(top, ceiling) + 0.07 * ceiling
        is_best = np.array([plan is answer.best for plan in plans])
        forbidden = np.array([bool(plan.violations) for plan in plans])
        for bar in axes.patches:
            bar.set_height(max(0.0, min(bar.get_height(), ceiling - bar.get_y())))
        axes.plot(x[is_best], tips[is_best], label=f"Best{aim}", **STAR)
        for marker, shown, name in (
            ("x", forbidden, "Not allowed"),
            ("^", (top > ceiling) & ~forbidden, "Taller"),
        ):
            if shown.any():
                axes.plot(x[shown], tips[shown], marker, color="black", markersize=3, label=name)
        axes.set(ylim=(0, 1.15 * ceiling), ylabel=f"Latency ({unit})")
        if study.case.calibration:
            _mark_compressed(axes, row, factor, ceiling, letters)
            uncompressed = answer.baselines["uncompressed"]
            if uncompressed and (level := uncompressed.total_s / factor) <= ceiling * (1 + 1e-9):
                axes.axhline(level, label="Best uncompressed", zorder=0, **_UNCOMPRESSED)
        axes.set_title(_cuts_title(answer, f"{format_number(best)} {unit}", int(15 * width_in)))
    labels_in = name_columns(panels[-1], [column.label for column in study.cut_columns])
    panels[-1].set_xlabel("Cut after")
    height_in = 0.7 + labels_in + max(1.3, 0.95 * len(panels))
    if study.case.calibration:
        legend_above(figure, width_in, 3, 5)
        # Titles take another line, and letters need room. Six links must still fit on a page.
        height_in = min(height_in + 0.3 + 0.25 * len(panels), _TALLEST_FIGURE_IN)
    else:
        legend_above(figure, width_in, 3 if aim else 4)
    figure.set_figheight(height_in)
    return figure


def _cuts_title(answer: Answer, latency: str, most: int) -> str:
    """The best plan, in lines of `most` characters."""
    best = answer.best
    title = f"{label(answer.link_name, 14)}: {latency}, "
    name = best.cut if best.compression else full_name(best)
    if len(title + name) > most:
        title += "\n"
    title += label(name, most)
    if best.compression:
        words = change_words(best)
        title += f"\n{label(best.codec, most - len(words))} ({words})"
    return title


def _mark_compressed(
    axes: Any, plans: list[Plan | None], factor: float, ceiling: float, letters: Letters
) -> None:
    """Hatch each compressed bar's transfer, and put its letter above its other marks."""
    for x, plan in enumerate(plans):
        if plan and plan.compression:
            start = min(plan.device_s / factor, ceiling)
            height = min(plan.transfer_s / factor, ceiling - start)
            _bars(axes, x, height, 0.8, LIGHT, bottom=start, hatch="//////", label="Compressed")
            tip = min(plan.total_s / factor, ceiling) + 0.07 * ceiling
            axes.annotate(letters.of(plan), (x, tip), xytext=(0, 6), ha="center", **_LETTER)
    # Parts that start above the ceiling have no height, and would show as lines in the new room.
    for bar in axes.patches:
        bar.set_visible(bar.get_y() <= ceiling)
    axes.set_ylim(0, 1.35 * ceiling)


@styled
def layers(study: Study, table: Table) -> PaperFigure:
    """Forward and backward time on each machine, and output sizes."""
    cost = study.problem.cost
    rows = table.data
    width_in = study.recipe.width_in
    figure, panels = page(width_in, 1, len(cost.machines) + 1)
    phases = {"forward": DARK, "backward": LIGHT} if cost.training else {"forward": DARK}
    x = np.arange(len(rows))
    width = 0.8 / len(phases)

    def column(key: str) -> Any:
        return np.array([row.get(key) for row in rows], dtype=float)

    for axes, (machine, profile) in zip(panels, cost.profiles.items(), strict=False):
        unit, factor = unit_for("seconds", [max(np.nan_to_num(column(f"{machine}_forward_s")))])
        for k, (phase, colour) in enumerate(phases.items()):
            at = x - 0.4 + width * (k + 0.5)
            key = f"{machine}_{phase}"
            _bars(axes, at, column(f"{key}_s") / factor, width, colour, label=phase.capitalize())
            _quartiles(axes, at, column(f"{key}_q1_s") / factor, column(f"{key}_q3_s") / factor)
        scaled = "" if profile.scale == 1 else f", scaled ×{profile.scale:g}"
        title = f"{machine.capitalize()} ({profile.source}{scaled})"
        axes.set(title=title, ylabel=f"Time ({unit})", ylim=(0, None))
    unit, factor = unit_for("bytes", [column("output_bytes").max()])
    _bars(panels[-1], x, column("output_bytes") / factor, 0.8, MIDDLE)
    panels[-1].set_ylabel(f"Output ({unit})")
    labels_in = name_columns(panels[-1], [row["layer"] for row in rows])
    legend_above(figure, width_in, 2)
    figure.set_figheight(0.3 + labels_in + 0.85 * len(panels))
    return figure


@styled
def bandwidth(study: Study, letters: Letters) -> PaperFigure:
    """Latency against the uplink, with the baselines and the switch points."""
    width_in = study.recipe.width_in
    plans = study.curve
    figure, (axes,) = page(width_in, 2.9 if study.case.calibration else 2.4)
    unit, factor = unit_for("seconds", [plan.total_s for plan in plans])
    rates = np.array([plan.link.uplink_bps for plan in plans]) / 1e6
    best = np.array([plan.total_s for plan in plans]) / factor
    aim = for_objective(study.recipe.options)
    axes.plot(rates, best, color=LIGHT, linewidth=3, label=f"Best cut{aim}", solid_capstyle="butt")
    shown = [best]
    # A sweep has no deadline, so what is forbidden is so at every rate.
    forbidden = forbidden_baselines(plans[0])
    for key, style in _BASELINE_LINES.items():
        if key not in study.baseline_names:
            continue
        name = study.baseline_names[key]
        if key in forbidden:
            name += " (not allowed)"
        values = (
            np.array([getattr(plan.baselines, f"{key}_s") for plan in plans], dtype=float) / factor
        )
        if np.isfinite(values).all():
            axes.plot(rates, values, label=name, **style)
            shown.append(values)
    low = min(v.min() for v in shown)
    high = max(best.max(), *(v.min() for v in shown))
    logarithmic(axes, "x", rates[0], rates[-1])
    logarithmic(axes, "y", (low or 1e-6) / 1.5, (high or 1.0) * 2.5)
    switches = [region.from_bps / 1e6 for region in study.sweep.regions[1:]]
    axes.plot(switches, np.interp(switches, rates, best), "o", color="black", markersize=2.5)
    # Every switch point has its line, and its rate where there is room.
    room = math.log(rates[-1] / rates[0]) * 0.14 / (width_in - 0.7)
    labelled: list[float] = []
    for rate in switches:
        axes.axvline(rate, color="0.5", linewidth=0.4, zorder=0)
        if not labelled or math.log(rate / labelled[-1]) > room:
            labelled.append(rate)
    if labelled:
        top = axes.secondary_xaxis("top")
        top.set_xticks(labelled, [format_number(rate) for rate in labelled], rotation=90)
        top.set_xticks([], minor=True)
        subject = "cut or codec" if study.case.calibration else "cut"
        top.set_xlabel(f"The best {subject} changes at (Mbit/s)")
    axes.set(xlabel="Uplink (Mbit/s)", ylabel=f"Latency ({unit})")
    columns = 3
    if width_in < 5 and (aim or forbidden):
        columns = 1
    elif width_in < 5 and study.case.calibration:
        columns = 2
    figure.legend(loc="outside lower center", ncols=columns)
    if study.case.calibration:
        _letter_regions(axes, study, room, letters)
    return figure


def _letter_regions(axes: Any, study: Study, room: float, letters: Letters) -> None:
    """At the foot of each region that is wide enough. `room` is the logarithm of a ratio."""
    for region in study.sweep.regions:
        if math.log(region.to_bps / region.from_bps) > 0.7 * room:
            middle = math.sqrt(region.from_bps * region.to_bps) / 1e6
            place = {"transform": axes.get_xaxis_transform(), "ha": "center", "va": "bottom"}
            axes.text(middle, 0.01, letters.of(region.plan), **place)


@styled
def front(study: Study) -> PaperFigure:
    """Latency against energy, with a line for each link."""
    width_in = study.recipe.width_in
    plans = [plan for own in study.fronts for plan in own]
    figure, (axes,) = page(width_in, 2.1)
    time_unit, seconds = unit_for("seconds", [plan.total_s for plan in plans])
    energy_unit, joules = unit_for("joules", [plan.energy_j or 0 for plan in plans])
    for k, (answer, own) in enumerate(zip(study.answers, study.fronts, strict=True)):
        x, y = (np.array([(p.total_s, p.energy_j or 0) for p in own]) / (seconds, joules)).T
        # All on the device is one point at every link, so later marks are smaller.
        mark = _MARKS[k] | {"markersize": 4 + 2.5 * (len(study.fronts) - 1 - k) ** 0.7}
        name = label(answer.link_name, 14)
        axes.step(x, y, where="post", color="0.4", linewidth=0.6, label=name, **mark)
    reach = 2 * np.max([(p.total_s, p.energy_j or 0) for p in plans], axis=0)
    allowed = [p for own in study.cut_points for p in own if not p.violations]
    others = np.array([(p.total_s, p.energy_j or 0) for p in allowed]).reshape(-1, 2)
    near = others[(others <= reach).all(axis=1)] / (seconds, joules)
    name = "Other cuts, any link" if len(study.fronts) > 1 else "Other cuts"
    axes.plot(*near.T, ".", color="0.6", markersize=3, zorder=1, label=name)
    # A ring must be wider than the mark inside it.
    for ringed, size in ((plans, 7.5 + 2.5 * (len(study.fronts) - 1) ** 0.7), (allowed, 4.5)):
        coded = np.array([(p.total_s, p.energy_j or 0) for p in ringed if p.compression])
        coded = coded.reshape(-1, 2)
        coded = coded[(coded <= reach).all(axis=1)] / (seconds, joules)
        if len(coded):
            axes.plot(*coded.T, markersize=size, zorder=1, label="Compressed", **RING)
    axes.margins(0.08)
    axes.locator_params(nbins=5)
    axes.set(
        xlabel=f"Predicted latency ({time_unit})", ylabel=f"Modelled device energy ({energy_unit})"
    )
    legend_above(figure, width_in, 3)
    return figure


@styled
def speedups(
    answers: list[Answer], baselines: dict[str, str], objective: str, width_in: float
) -> PaperFigure:
    """The gain over each of the named `baselines`, with a line for each workload and link."""
    is_crowded = len(baselines) > 3
    height_in = 1.0 + 0.32 * len(answers) if is_crowded else 0.85 + 0.16 * len(answers)
    figure, (axes,) = page(width_in, height_in)
    y = np.arange(len(answers))
    values = [1.0]
    forbidden = []
    for k, ((key, name), mark) in enumerate(zip(baselines.items(), _MARKS, strict=False)):
        gains = np.array([answer.speedup(key) for answer in answers], dtype=float)
        at = y + 0.18 * (k - len(baselines) // 2)
        axes.plot(gains, at, linestyle="", label=name, **mark)
        values += list(gains[gains > 0])
        for answer, gain, own_y in zip(answers, gains, at, strict=True):
            if (baseline := answer.baselines[key]) and baseline.violations:
                forbidden.append((gain, own_y))
    if forbidden:
        axes.plot(*np.transpose(forbidden), **CROSS)
    logarithmic(axes, "x", min(values) / 1.2, max(values) * 1.3)
    axes.axvline(1, color="black", linewidth=0.5, zorder=0)
    names = [f"{label(a.workload, int(8 * width_in))}, {label(a.link_name, 12)}" for a in answers]
    axes.set_yticks(y, names)
    axes.set_ylim(len(answers) - 0.5, -0.5)
    axes.grid(axis="y", color="0.88", linewidth=0.5)
    axes.set_xlabel("Energy saving (×)" if objective == "energy" else "Speed-up (×)")
    legend_above(figure, width_in, 2, 3 if is_crowded else 6)
    return figure


@styled
def verification(result: Verification, width_in: float) -> PaperFigure:
    """Predicted against measured, for each cut that was run."""
    figure, (axes,) = page(width_in, 2.3)
    unit, factor = unit_for("seconds", [cut.measured_s for cut in result.cuts])
    predicted, measured = (
        np.array([(cut.predicted_s, cut.measured_s) for cut in result.cuts]).T / factor
    )
    low, high = np.array([np.percentile(cut.samples_s, [25, 75]) for cut in result.cuts]).T / factor
    ends = np.array([min(predicted.min(), low.min()) / 1.3, max(predicted.max(), high.max()) * 1.3])
    axes.fill_between(ends, ends / 1.05, ends / 0.95, color=LIGHT, linewidth=0, label="Within 5%")
    _quartiles(axes, predicted, low, high)
    chosen = np.array([cut.chosen for cut in result.cuts])
    axes.plot(predicted[~chosen], measured[~chosen], linestyle="", label="Other cuts", **_MARKS[0])
    axes.plot(predicted[chosen], measured[chosen], label="Chosen cut", **STAR)
    forbidden = np.array([not cut.allowed for cut in result.cuts])
    if forbidden.any():
        axes.plot(predicted[forbidden], measured[forbidden], **CROSS)
    for which in "xy":
        logarithmic(axes, which, *ends)
    what = "time per frame" if result.figure == "step_s" else "step"
    axes.set(xlabel=f"Predicted {what} ({unit})", ylabel=f"Measured {what} ({unit})")
    legend_above(figure, width_in, 3)
    return figure
