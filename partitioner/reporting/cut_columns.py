"""Choosing the cuts that get a bar in the figure of cuts."""

from collections.abc import Sequence
from typing import NamedTuple

from partitioner.core.graph import Graph
from partitioner.core.plan import Plan, Plans
from partitioner.reporting.node_groups import group_nodes


class CutColumn(NamedTuple):
    """One bar, with its plan at each link. `--at` with its `label` gives that very cut."""

    label: str
    plans: list[Plan | None]


def cut_columns(
    graph: Graph, points: Sequence[Plans], best: Sequence[Plan], most: int
) -> list[CutColumn]:
    """About `most` bars, from each link's cut `points` and its `best` plan.

    A best cut can end at different depths in parallel branches, and then no layer names it. The
    reader sees it as an extra bar at the end, labelled `(best)`.
    """
    columns: dict[int, CutColumn] = {}
    for priced in zip(*points, strict=True):
        pairs = zip(priced, best, strict=True)
        plans: list[Plan | None] = [own if own.stages == p.stages else p for p, own in pairs]
        count = _leading_count(graph, priced[0])
        columns[count] = CutColumn(graph.nodes[count - 1].name if count else "(none)", plans)
    if len(graph.nodes) > most:
        columns = {count: columns[count] for count in _thinned(graph, columns, best, most)}
    shown = list(columns.values())
    apart = [
        None if any(column.plans[link] is plan for column in shown) else plan
        for link, plan in enumerate(best)
    ]
    return [*shown, CutColumn("(best)", apart)] if any(apart) else shown


def _leading_count(graph: Graph, plan: Plan) -> int:
    """How many of the graph's first nodes a cut point's head holds, with no gap.

    Ties can bring later nodes into the head too, and a cut after one of those would be another.
    """
    head = plan.stages[0].nodes
    return sum(graph.index[name] == position for position, name in enumerate(head))


def _thinned(
    graph: Graph, columns: dict[int, CutColumn], best: Sequence[Plan], most: int
) -> list[int]:
    """Both ends and the best cuts. Each group of layers with none of those gets its cheapest."""

    def rank(count: int) -> tuple[bool, float]:
        plan = columns[count].plans[0]
        assert plan
        return bool(plan.violations), plan.value

    shown = {*list(columns)[:1], *list(columns)[-1:]}
    for count, column in columns.items():
        if any(plan is own for plan, own in zip(column.plans, best, strict=True)):
            shown.add(count)
    group_count = most - len({plan.stages for plan in best})
    for group in group_nodes(graph, range(len(graph.nodes)), group_count):
        inside = [node + 1 for node in group.nodes if node + 1 in columns]
        if inside and shown.isdisjoint(inside):
            shown.add(min(inside, key=rank))
    return sorted(shown)
