"""Asking the planner everything that a report shows about one workload."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from partitioner.core.errors import PartitionerError
from partitioner.core.link import Link
from partitioner.core.plan import Plan, Plans, Sweep
from partitioner.planning import Batches, Problem, change_front_at, front_of, sweep_of
from partitioner.reporting.cut_columns import CutColumn, cut_columns
from partitioner.reporting.node_groups import Group, group_nodes
from partitioner.reporting.recipe import Case, Recipe
from partitioner.reporting.table import short_number

BASELINES = {
    "all_device": "All on the device",
    "all_server": "All on the server",
    "single_tensor": "Best single-tensor cut",
}
# With a calibration there are two more, and all on the server needs telling apart from one of them.
CALIBRATED_BASELINES = BASELINES | {
    "all_server": "Server, uncompressed",
    "uncompressed": "Best uncompressed cut",
    "compressed_input": "Server, compressed input",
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
        self.problem = _problem(case, recipe)
        calibrated = self.problem.calibrated
        self.max_change = calibrated.max_change if calibrated else None
        # These say which machines' times for codecs are estimates.
        self.codec_notes = calibrated.notes if calibrated else []
        self.baseline_names = CALIBRATED_BASELINES if recipe.is_calibrated else BASELINES
        self._swept = self.problem.varied(deadline_s=None)
        self.graph = self.problem.cost.graph
        count = len(self.graph.nodes)
        self.stride = 1 if count <= _MOST_CUT_POINTS else count // _SAMPLED_CUT_POINTS
        self.answers = list(map(self._answer, link_names(recipe.links), recipe.links))

    def _answer(self, name: str, link: Link) -> Answer:
        best = self.problem.best(link)
        chain = self.problem.varied(single_tensor=True).best_if_any(link)
        unsplit = self.problem.unsplit_plans(link)
        others = [unsplit.get("device"), unsplit.get("server"), chain]
        if self.recipe.is_calibrated:
            others.append(self.problem.uncompressed_plan(link))
            others.append(self.problem.compressed_input_plan(link))
        baselines = dict(zip(self.baseline_names, others, strict=True))
        return Answer(self.case.name, name, best, baselines)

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

    @cached_property
    def change_fronts(self) -> list[Plans]:
        """For each link, the latency-change front, fastest first; none without a calibration.

        The best plan and the best uncompressed one are always there, on the front or not.
        """
        if not self.case.calibration:
            return []
        fronts = []
        for answer in self.answers:
            plans = list(change_front_at(self.problem, answer.best.link))
            for plan in (answer.best, answer.baselines["uncompressed"]):
                if plan and not any(map(plan.runs_like, plans)):
                    plans.append(plan)
            fronts.append(Plans(sorted(plans, key=lambda plan: plan.total_s)))
        return fronts


def _problem(case: Case, recipe: Recipe) -> Problem:
    """Among several calibrated workloads, an error says which one it is about."""
    try:
        return Problem(
            Batches(case.device, case.server, case.edge), recipe.options, case.calibration
        )
    except PartitionerError as error:
        if case.calibration and len(recipe.cases) > 1:
            raise PartitionerError(f"{case.name}: {error}") from None
        raise


def forbidden_baselines(plan: Plan) -> list[str]:
    """The keys of the baselines that break a constraint."""
    keys = [f"all_{machine}" for machine in plan.baselines.forbidden]
    return [*keys, "compressed_input"] if plan.baselines.compressed_input_forbidden else keys


def link_names(links: tuple[Link, ...]) -> list[str]:
    """A short name for each link, that no other has."""
    names = [link.name or f"{short_number(link.uplink_bps / 1e6)} Mbit/s" for link in links]
    if len(set(links)) < len(links):
        raise PartitionerError("The same link is given twice.")
    return [f"{name} ({k + 1})" if names.count(name) > 1 else name for k, name in enumerate(names)]
