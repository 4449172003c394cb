"""Asking the planner everything that a report shows about one workload."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.core.plan import Plan, Plans, Sweep
from partitioner.planning import Problem, front_of, sweep_of
from partitioner.reporting.cut_columns import CutColumn, cut_columns
from partitioner.reporting.node_groups import Group, group_nodes
from partitioner.reporting.recipe import Case, Recipe
from partitioner.reporting.table import short_number

BASELINES = {
    "all_device": "All on the device",
    "all_server": "All on the server",
    "single_tensor": "Best single-tensor cut",
}
_CURVE_POINTS = 120
_MOST_CUT_POINTS = 2000
_SAMPLED_CUT_POINTS = 300
# A graph with too many cuts to list takes a search for each point of its front.
_FRONT_RESOLUTION = 0.1


class Answer(NamedTuple):
    """The best plan at one link, and those to compare it with; None where one cannot be had."""

    workload: str
    link_name: str
    best: Plan
    baselines: dict[str, Plan | None]

    def speedup(self, baseline: str) -> float | None:
        """How many times better the best plan is, by its objective."""
        other = self.baselines[baseline]
        return other.value / self.best.value if other and self.best.value else None


class Study:
    """Each result is computed when it is first wanted."""

    def __init__(self, case: Case, recipe: Recipe) -> None:
        self.case = case
        self.recipe = recipe
        self.problem = Problem(
            case.device, case.server, case.edge, recipe.options, case.calibration
        )
        self._swept = self.problem.varied(deadline_s=None)
        self.graph = self.problem.cost.graph
        count = len(self.graph.nodes)
        self.stride = 1 if count <= _MOST_CUT_POINTS else count // _SAMPLED_CUT_POINTS
        self.answers = list(map(self._answer, link_names(recipe.links), recipe.links))

    def _answer(self, name: str, link: Link) -> Answer:
        best = self.problem.best(link)
        chain = self.problem.varied(single_tensor=True).best_if_any(link)
        unsplit = self.problem.unsplit_plans(link)
        others = (unsplit.get("device"), unsplit.get("server"), chain)
        return Answer(self.case.name, name, best, dict(zip(BASELINES, others, strict=True)))

    @cached_property
    def groups(self) -> list[Group]:
        """As many as fit across a figure."""
        return group_nodes(self.graph, range(len(self.graph.nodes)), self._most_bars)

    @cached_property
    def cut_points(self) -> list[Plans]:
        """For each link, one in `stride` of the cut points."""
        return [self.problem.cut_points(link, self.stride) for link in self.recipe.links]

    @cached_property
    def cut_columns(self) -> list[CutColumn]:
        """The bars of the figure of cuts."""
        best = [answer.best for answer in self.answers]
        return cut_columns(self.graph, self.cut_points, best, self._most_bars)

    @property
    def _most_bars(self) -> int:
        return 24 if self.recipe.width == "single" else 48

    @property
    def is_grouped(self) -> bool:
        """Whether figures show groups of layers, not layers."""
        return len(self.groups) < len(self.graph.nodes)

    @cached_property
    def sweep(self) -> Sweep:
        """Along the first link's round trip and ratio of rates, with no deadline."""
        return sweep_of(self._swept, self.recipe.links[0], self.recipe.from_bps, self.recipe.to_bps)

    @cached_property
    def curve(self) -> list[Plan]:
        """The best plan at closely spaced uplinks, at each switch point and at the first link."""
        link = self.recipe.links[0]
        regions = self.sweep.regions
        low_bps = regions[0].from_bps
        high_bps = regions[-1].to_bps
        spaced = {float(f"{rate:.3g}") for rate in np.geomspace(low_bps, high_bps, _CURVE_POINTS)}
        rates = spaced | {link.uplink_bps, high_bps, *(region.from_bps for region in regions)}
        placements = {r.from_bps: self._swept.candidate_of(r.plan) for r in regions}
        return [
            self._swept.price(placements[self.sweep.at(rate).from_bps], link.at(rate))
            for rate in sorted(rates)
            if low_bps <= rate <= high_bps
        ]

    @cached_property
    def fronts(self) -> list[Plans]:
        """For each link, the latency-energy front; none without power figures."""
        if self.recipe.options.compute_w is None:
            return []
        resolution = 0.0 if self.problem.search.cut_list else _FRONT_RESOLUTION
        return [front_of(self.problem, link, resolution) for link in self.recipe.links]


def link_names(links: tuple[Link, ...]) -> list[str]:
    """A short name for each link, that no other has."""
    names = [link.name or f"{short_number(link.uplink_bps / 1e6)} Mbit/s" for link in links]
    if len(set(links)) < len(links):
        raise PartitionerError("The same link is given twice.")
    return [f"{name} ({k + 1})" if names.count(name) > 1 else name for k, name in enumerate(names)]
