"""The graph, drawn as a column of nodes with arcs for skips, and the cut through it."""

import math
from typing import Any

from matplotlib.patches import Arc

from partitioner.core.errors import some_of
from partitioner.core.graph import Graph
from partitioner.core.plan import Crossing, Plan
from partitioner.core.tabular import Row
from partitioner.core.units import format_bytes
from partitioner.reporting.canvas import MACHINE_COLOURS, PaperFigure, label, outlined, page, styled
from partitioner.reporting.node_groups import group_nodes

_MOST_ROWS = 28
_ROW_IN = 0.135
_MARKERS = {"device": "o", "edge": "D", "server": "s"}


def diagram_rows(graph: Graph, plan: Plan) -> list[Row]:
    """The inputs, then each stage's nodes or groups. `reads` lists rows, by number."""
    inputs = some_of([tensor.name for tensor in graph.inputs], 2)
    rows: list[Row] = [{"name": inputs, "kind": "input", "machine": "device", "stage": 0}]
    members: list[list[int]] = [[]]
    for number, stage in enumerate(plan.stages):
        nodes = [graph.index[name] for name in stage.nodes]
        most = max(5, math.ceil(_MOST_ROWS * len(nodes) / len(graph.nodes)))
        for name, own in group_nodes(graph, nodes, most):
            kind = graph.nodes[own[0]].kind if len(own) == 1 else f"{len(own)} nodes"
            rows.append({"name": name, "kind": kind, "machine": stage.machine, "stage": number})
            members.append(own)
    row_of = {None: 0} | {node: number for number, nodes in enumerate(members) for node in nodes}
    for number, (row, nodes) in enumerate(zip(rows, members, strict=True)):
        read = {
            row_of[graph.tensors[t].producer] for node in nodes for t in graph.nodes[node].inputs
        }
        row |= {"row": number, "reads": " ".join(map(str, sorted(read - {number})))}
    return rows


@styled
def diagram(rows: list[Row], plan: Plan, width_in: float) -> PaperFigure:
    """Positions are in rows downwards, and in fractions of the width across."""
    starts = [k for k in range(1, len(rows)) if rows[k]["stage"] != rows[k - 1]["stage"]]
    y = [k + 1.2 * sum(start <= k for start in starts) for k in range(len(rows))]
    figure, (axes,) = page(width_in, 0.3 + _ROW_IN * (y[-1] + 1.5))
    axes.set(xlim=(0, 1), ylim=(y[-1] + 0.7, -0.8))
    axes.set_axis_off()
    spine = 0.2
    letters = int(8.5 * width_in)
    for row, own_y in zip(rows, y, strict=True):
        for source in map(int, row["reads"].split()):
            crosses = rows[source]["machine"] != row["machine"]
            style: dict[str, Any] = {
                "color": "black" if crosses else "0.55",
                "linewidth": 1.2 if crosses else 0.6,
                "zorder": 1,
            }
            if source == row["row"] - 1:
                axes.plot([spine, spine], [y[source], own_y], **style)
            else:
                span = own_y - y[source]
                bulge = 0.38 * (span / y[-1]) ** 0.6
                axes.add_patch(
                    Arc((spine, own_y - span / 2), bulge, span, theta1=90, theta2=270, **style)
                )
        axes.text(spine + 0.035, own_y, label(row["name"], letters), va="center")
        axes.text(
            1, own_y, label(row["kind"], letters * 2 // 3), va="center", ha="right", color="0.3"
        )
    for machine, marker in _MARKERS.items():
        if own := [at for row, at in zip(rows, y, strict=True) if row["machine"] == machine]:
            style = outlined(marker, MACHINE_COLOURS[machine])
            axes.plot([spine] * len(own), own, linestyle="", label=machine.capitalize(), **style)
    for start in starts:
        source, target = (rows[k]["machine"] for k in (start - 1, start))
        if target == "device":
            sent = [c for c in plan.crossing if c.destination == "device"]
        else:
            sent = [c for c in plan.crossing if c.source == source and c.destination != "device"]
        size = format_bytes(sum(crossing.size_bytes for crossing in sent))
        middle = y[start] - 1.1
        axes.plot([0, 1], [middle, middle], "--", color="black", linewidth=0.8)
        text = f"cut: {len(sent)} {'tensor' if len(sent) == 1 else 'tensors'}, {size}"
        if plan.calibrated_on:
            text += _sent_as(sent, 2 * letters // 3)
        axes.text(0.62, middle, text, va="center", ha="center", bbox={"color": "white", "pad": 1})
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def _sent_as(sent: list[Crossing], most: int) -> str:
    """What follows a size, where sizes may be those after compression."""
    codecs = " + ".join(dict.fromkeys(crossing.codec for crossing in sent if crossing.codec))
    if not codecs:
        return " uncompressed"
    partly = "" if all(crossing.codec for crossing in sent) else " partly"
    return f"{partly} as {label(codecs, most)}"
