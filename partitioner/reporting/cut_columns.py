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

    A best cut that is no cut point has no layer to be named by, and goes in a last bar, `(best)`.
    """
    columns: dict[int, CutColumn] = {}
    for priced in zip(*points, strict=True):
        pairs = zip(priced, best, strict=True)
        plans: list[Plan | None] = [own if own.stages == p.stages else p for p, own in pairs]
        last = _cut_after(graph, priced[0])
        columns[last] = CutColumn("(none)" if last < 0 else graph.nodes[last].name, plans)
    if len(graph.nodes) > most:
        columns = {last: columns[last] for last in _thinned(graph, columns, best, most)}
    shown = list(columns.values())
    apart = [
        None if any(column.plans[link] is plan for column in shown) else plan
        for link, plan in enumerate(best)
    ]
    return [*shown, CutColumn("(best)", apart)] if any(apart) else shown


def _cut_after(graph: Graph, plan: Plan) -> int:
    """The last node that a cut point's head holds with all before it; -1 for an empty head.

    Ties can bring later nodes into the head too, and a cut after one of those would be another.
    """
    head = plan.stages[0].nodes
    return sum(graph.index[name] == position for position, name in enumerate(head)) - 1


def _thinned(
    graph: Graph, columns: dict[int, CutColumn], best: Sequence[Plan], most: int
) -> list[int]:
    """Both ends and the best cuts. Each group of layers with none of those gets its cheapest."""

    def rank(last: int) -> tuple[bool, float]:
        plan = columns[last].plans[0]
        assert plan
        return bool(plan.violations), plan.value

    shown = {*list(columns)[:1], *list(columns)[-1:]}
    for last, column in columns.items():
        if any(plan is own for plan, own in zip(column.plans, best, strict=True)):
            shown.add(last)
    group_count = most - len({plan.stages for plan in best})
    for group in group_nodes(graph, range(len(graph.nodes)), group_count):
        inside = [node for node in group.nodes if node in columns]
        if inside and shown.isdisjoint(inside):
            shown.add(min(inside, key=rank))
    return sorted(shown)
