"""The figure of latency against change."""

from typing import Any

import numpy as np

from partitioner.core.calibration import DEFAULT_MAX_CHANGE, MEANINGS
from partitioner.core.plan import Plan, Plans
from partitioner.core.units import format_share
from partitioner.reporting.canvas import (
    CROSS,
    DARK,
    LIGHT,
    MIDDLE,
    STAR,
    PaperFigure,
    label,
    legend_above,
    logarithmic,
    outlined,
    page,
    styled,
)
from partitioner.reporting.compression import change_of
from partitioner.reporting.letters import Letters
from partitioner.reporting.study import Answer
from partitioner.reporting.summaries import for_objective
from partitioner.reporting.table import unit_for

# Plans past this multiple of the budget are left out, so that those near it stay apart.
_WIDEST = 10
# A letter takes about this share of the panel's height.
_LETTER_HEIGHT = 0.075


def widest_bound(max_change: float) -> float:
    """The largest bound that the figure shows."""
    return _WIDEST * (max_change or DEFAULT_MAX_CHANGE)


@styled
def change_chart(
    answer: Answer, plans: Plans, max_change: float, width_in: float, letters: Letters
) -> PaperFigure:
    """One link's `plans`, fastest first. The steps give the least latency within each budget."""
    best = answer.best
    assert best.calibrated_on
    shown = [plan for plan in plans if change_of(plan).bound <= widest_bound(max_change)]
    figure, (axes,) = page(width_in, 2.7)
    unit, factor = unit_for("seconds", [plan.total_s for plan in shown])
    y = np.array([plan.total_s for plan in shown]) / factor
    changes = map(change_of, shown)
    measured, low, high, bound = (
        100 * np.array([(c.measured, c.low, c.high, c.bound) for c in changes]).T
    )

    axes.hlines(y, low, high, color="black", linewidth=0.5)
    axes.plot(measured, y, linestyle="", label="Measured, 95% interval", **outlined("o", "white"))
    is_step = bound == np.minimum.accumulate(bound)
    axes.step(bound[is_step], y[is_step], where="pre", color=LIGHT, linewidth=2.5, zorder=0)
    axes.plot(bound, y, linestyle="", label="Bound", **outlined("s", DARK))
    is_best = np.array([plan.runs_like(best) for plan in shown])
    name = f"Chosen{for_objective(best.options)}"
    axes.plot(bound[is_best], y[is_best], label=name, **STAR | {"markersize": 11})
    if (forbidden := np.array([bool(plan.violations) for plan in shown])).any():
        axes.plot(bound[forbidden], y[forbidden], **CROSS)
    name = f"Budget, {format_share(max_change)}"
    axes.axvline(100 * max_change, color=MIDDLE, linestyle=":", label=name)
    if uncompressed := answer.baselines["uncompressed"]:
        level = uncompressed.total_s / factor
        axes.axhline(level, color="0.4", linestyle="--", linewidth=0.7, label="Best uncompressed")

    logarithmic(axes, "y", (y.min() or 1e-6) / 1.1, (y.max() or 1.0) * 1.1)
    axes.margins(x=0.08)
    axes.locator_params(axis="x", nbins=5)
    _add_letters(axes, shown, y, best, letters)
    meaning = MEANINGS[best.calibrated_on.measure].capitalize()
    axes.set(xlabel=f"{meaning} (%)", ylabel=f"Predicted latency ({unit})")
    axes.set_title(f"{label(answer.workload, int(8 * width_in))}, {label(answer.link_name, 14)}")
    legend_above(figure, width_in, 2, 3)
    return figure


def _add_letters(axes: Any, plans: list[Plan], y: Any, best: Plan, letters: Letters) -> None:
    """In the right margin, level with the best plan and with each other that has room."""
    bottom, top = axes.get_ylim()
    room = (top / bottom) ** _LETTER_HEIGHT
    lettered = [k for k, plan in enumerate(plans) if plan.runs_like(best)]
    for k in range(len(plans)):
        if all(y[k] > room * y[other] or y[other] > room * y[k] for other in lettered):
            lettered.append(k)
    for k in sorted(lettered):
        axes.axhline(y[k], color="0.88", linewidth=0.5, zorder=-1)
        place = {"transform": axes.get_yaxis_transform(), "va": "center"}
        axes.text(1.01, y[k], letters.of(plans[k]), **place)
